"""Define the record in which the head stores the nodes' facts and the checks' results for `doctor`."""

from dataclasses import dataclass
from typing import ClassVar

from daskslurm.node.facts import NodeFacts
from daskslurm.plan.findings import Finding, Measurement
from daskslurm.plan.network import Network


@dataclass(frozen=True)
class Survey:
    FILE: ClassVar[str] = "survey.json"

    nodes: tuple[NodeFacts, ...]
    network: Network | None = None
    network_problem: str = ""
    warnings: tuple[str, ...] = ()
    transport: str = ""
    mode: str = ""
    findings: tuple[Finding, ...] = ()
    measured: tuple[Measurement, ...] = ()
