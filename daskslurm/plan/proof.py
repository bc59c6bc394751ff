"""Which worker probes which before "ready", and what their findings prove."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from daskslurm import text
from daskslurm.errors import DaskSlurmError
from daskslurm.plan.model import NodePlan

_RDMA = re.compile(r"(rc|dc|ud)(_\w+)?|srd")
_FIREWALL = "workers listen on free ports: open them between nodes, or pass another --interface"


@dataclass(frozen=True)
class Probe:
    worker: str
    peer: str | None
    gpu: bool


@dataclass(frozen=True)
class Finding:
    worker: str
    peer: str | None = None
    lanes: tuple[tuple[str, ...], ...] = ()  # transport and device
    library: str = ""
    gpu: str = ""
    gpu_error: str = ""
    unreachable: str = ""  # the peer, for the worker
    silent: str = ""  # the worker, for the scheduler


@dataclass
class Proof:
    transport: str = ""
    faults: dict[str, DaskSlurmError] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def ring(nodes: Sequence[NodePlan]) -> list[Probe]:
    """Every worker calls one on the next node, or on a lone node the next worker."""
    probes = []
    for node, following in zip(nodes, [*nodes[1:], nodes[0]], strict=True):
        for index, worker in enumerate(node.workers):
            peer = following.workers[(index + (following is node)) % len(following.workers)]
            probes.append(Probe(worker.name, None if peer is worker else peer.name, bool(worker.gpu)))
    return probes


def judge(nodes: Sequence[NodePlan], findings: Sequence[Finding], mode: str, chosen_by_auto: bool) -> Proof:
    node_of = {worker.name: node for node in nodes for worker in node.workers}
    proof, without_rdma = Proof(), {}
    gpus = Counter((node_of[finding.worker].name, finding.gpu) for finding in findings if finding.gpu)
    for finding in findings:
        node = node_of[finding.worker]
        if finding.silent:
            proof.faults[node.name] = DaskSlurmError("the scheduler cannot reach the workers here", _FIREWALL)
        elif finding.unreachable and finding.peer:
            cause = f"workers on {node.name} cannot reach the workers here"
            proof.faults.setdefault(node_of[finding.peer].name, DaskSlurmError(cause, _FIREWALL))
        elif finding.gpu_error:
            cause = f"a worker cannot use its GPU: {finding.gpu_error}"
            proof.faults[node.name] = DaskSlurmError(cause, "check `nvidia-smi` there, or pass --device cpu")
        elif gpus[node.name, finding.gpu] > 1:
            fix = "look for a preload or a variable that sets CUDA_VISIBLE_DEVICES or starts CUDA early"
            proof.faults[node.name] = DaskSlurmError("two workers are on the same GPU", fix)
        elif mode == "ib" and len(nodes) > 1 and finding.lanes and not _rdma_lanes(finding):
            without_rdma[node.name] = _no_rdma(finding, node)
    if chosen_by_auto:
        causes = text.fold({name: str(error) for name, error in without_rdma.items()})
        proof.warnings += [f"NO RDMA on {hosts}: {cause}" for hosts, cause in causes]
    else:
        proof.faults |= without_rdma
    proof.transport = _transport(nodes, findings, mode)
    if gpu_workers := sum(bool(worker.gpu) for node in nodes for worker in node.workers):
        distinct = len(gpus) == gpu_workers
        proof.transport += f", {text.count(gpu_workers, 'distinct GPU')}" if distinct else ", GPUs not verified"
    return proof


def _rdma_lanes(finding: Finding) -> list[tuple[str, ...]]:
    """Data goes over a connected transport where there is one; ud then only sets connections up."""
    lanes = [lane for lane in finding.lanes if _RDMA.fullmatch(lane[0])]
    return [lane for lane in lanes if not lane[0].startswith("ud")] or lanes


def _lanes(findings: Sequence[Finding]) -> str:
    devices: dict[str, set[str]] = {}
    for finding in findings:
        for transport, device in _rdma_lanes(finding) or finding.lanes:
            devices.setdefault(transport, set()).add(device)
    return " and ".join(f"{name} on {', '.join(text.few(sorted(devices[name]), 4))}" for name in sorted(devices))


def _no_rdma(finding: Finding, node: NodePlan) -> DaskSlurmError:
    cause = f"UCX connects to other nodes by {_lanes([finding])}, with no RDMA lane"
    if node.ucx_libraries and os.path.basename(os.path.dirname(os.path.dirname(finding.library))) == "libucx":
        fix = f"the UCX in {node.ucx_libraries} did not load, and PyPI's took its place: run its ucx_info -d"
    else:
        fix = "unset UCX_TLS and UCX_NET_DEVICES; `ucx_info -d` must list rc_verbs or rc_mlx5 on every node"
    return DaskSlurmError(cause, fix)


def _transport(nodes: Sequence[NodePlan], findings: Sequence[Finding], mode: str) -> str:
    if mode == "tcp":
        return f"tcp on {', '.join(text.few(sorted({node.interfaces[0] for node in nodes}), 3))}"
    if not (lanes := _lanes(findings)):
        alone = not any(finding.peer for finding in findings)
        return f"UCX, transport not verified ({'one worker' if alone else 'UCX does not tell'})"
    if len(nodes) == 1:
        return f"UCX {lanes}" + ", RDMA not verified (one node)" * (mode == "ib")
    unknown = sum(not finding.lanes for finding in findings)
    return f"UCX {lanes}" + (f", not verified for {text.count(unknown, 'worker')}" if unknown else "")
