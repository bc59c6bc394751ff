"""What an agent tells its fork server."""

from dataclasses import dataclass, field
from typing import Any

from daskslurm.plan.model import NodePlan, Shared

SCHEDULER, WORKERS = "scheduler", "workers"


@dataclass(frozen=True)
class RoleSpec:
    descriptor: int  # its link to the agent
    environ: dict[str, str]
    options: dict[str, Any]


@dataclass(frozen=True)
class Spec:
    shared: Shared
    node: NodePlan
    children: dict[str, RoleSpec]
    spill: str
    import_paths: tuple[str, ...]
    token: str
    patience: float  # how long a peer may be out of reach
    import_seals: dict[str, str] = field(default_factory=dict)
