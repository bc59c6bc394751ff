"""Choose which worker probes which before "ready", and judge the results."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from daskslurm import text
from daskslurm.errors import DaskSlurmError
from daskslurm.node.gpus import NVIDIA
from daskslurm.plan.findings import Finding, Probe
from daskslurm.plan.model import NodePlan, WorkerShape
from daskslurm.plan.modes import CUDA_FIX

_RDMA = re.compile(r"(rc|dc|ud)(_\w+)?|srd")
_FIREWALL = "workers listen on free ports: open them between nodes, or pass another --interface"
_RAILS = "every port that UCX uses must reach every other: list such ports in UCX_NET_DEVICES, or use --mode tcp"


@dataclass
class Proof:
    link: str = ""  # how workers reach each other, in words
    gpu_workers: int = 0
    distinct_gpus: int = 0  # that the workers were seen to use
    gpu_memory_moved: bool = False
    faults: dict[str, DaskSlurmError] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    ucx_fault: str = ""  # one of the faults, if all of them are UCX's, so that TCP may do better

    @property
    def transport(self) -> str:
        """Describe the result for the ready line."""
        parts = [self.link]
        if self.gpu_workers:
            verified = self.distinct_gpus == self.gpu_workers
            parts.append(text.count(self.gpu_workers, "distinct GPU") if verified else "GPUs not verified")
        if self.gpu_memory_moved:
            parts.append("GPU memory moved intact")
        return ", ".join(parts)


def _next_worker(node: NodePlan, index: int) -> WorkerShape:
    return node.workers[(index + 1) % len(node.workers)]


def ring(nodes: Sequence[NodePlan]) -> list[Probe]:
    """Have worker i call worker i + 1 of the next node, which crosses rails on a node with several NICs."""
    probes = []
    for node, following in zip(nodes, [*nodes[1:], nodes[0]], strict=True):
        for index, worker in enumerate(node.workers):
            peer, neighbour = _next_worker(following, index), _next_worker(node, index)
            # Inside a node, device memory takes another path.
            gpu_peers = [one.name for one in (peer, neighbour) if worker.is_cuda and one.is_cuda and one is not worker]
            probes.append(
                Probe(
                    worker=worker.name,
                    peer=None if peer is worker else peer.name,
                    gpu=worker.gpu is not None and worker.gpu.vendor == NVIDIA and bool(worker.gpu.uuid),
                    cuda=worker.is_cuda,
                    gpu_peers=tuple(dict.fromkeys(gpu_peers)),
                )
            )
    return probes


def judge(nodes: Sequence[NodePlan], findings: Sequence[Finding], mode: str, chosen_by_auto: bool) -> Proof:
    node_of = {worker.name: node for node in nodes for worker in node.workers}
    gpus = Counter((node_of[finding.worker].name, finding.gpu) for finding in findings if finding.gpu)
    moved = any(one.device_moved for one in findings) and not any(one.device_error for one in findings)
    proof = Proof(
        link=_describe_link(nodes, findings, mode),
        gpu_workers=sum(bool(worker.gpu) for node in nodes for worker in node.workers),
        distinct_gpus=len(gpus),
        gpu_memory_moved=moved,
        faults=_link_faults(findings, node_of, mode),
    )
    if mode == "ib" and len(nodes) > 1 and not proof.faults:
        _check_rdma(proof, findings, node_of, chosen_by_auto)
    gpu_faults = _gpu_faults(findings, node_of, gpus)
    if mode == "tcp":  # This is only a warning, since the job may never move an RMM object.
        causes = text.fold({node_of[one.worker].name: one.device_error for one in findings if one.device_error})
        proof.warnings += [f"GPU memory cannot be moved on {hosts}: {cause}" for hosts, cause in causes]
    elif proof.faults and not gpu_faults:
        hosts, cause = text.fold({name: error.cause for name, error in proof.faults.items()})[0]
        proof.ucx_fault = f"{hosts}: {cause}"
    proof.faults |= gpu_faults
    return proof


def _check_rdma(proof: Proof, findings: Sequence[Finding], node_of: dict[str, NodePlan], chosen_by_auto: bool) -> None:
    """Add a fault for each node that connects without RDMA, or only a warning if `auto` chose the mode."""
    without_rdma = {
        node_of[finding.worker].name: _no_rdma(finding, node_of[finding.worker])
        for finding in findings
        if finding.lanes and not _rdma_lanes(finding)
    }
    if chosen_by_auto:
        causes = text.fold({name: str(error) for name, error in without_rdma.items()})
        proof.warnings += [f"NO RDMA on {hosts}: {cause}" for hosts, cause in causes]
    else:
        proof.faults |= without_rdma
    if unknown := [node_of[finding.worker].name for finding in findings if not finding.lanes]:
        cause = "UCX does not tell which lanes it uses, so data may travel over TCP"
        fix = "`daskslurm doctor --bandwidth` shows"
        proof.warnings.append(f"RDMA NOT PROVEN on {text.hosts(unknown)}: {cause}; {fix}")


def outward(nodes: Sequence[NodePlan]) -> list[Probe]:
    """Have one worker on each node of a joining job call a worker of another job."""
    return [Probe(node.workers[0].name, None, gpu=False, cuda=node.workers[0].is_cuda) for node in nodes]


def judge_outward(
    proof: Proof, nodes: Sequence[NodePlan], findings: Sequence[Finding], mode: str, by_auto: bool
) -> None:
    """Add the results of the calls to other jobs to the proof of the job's own nodes."""
    node_of = {worker.name: node for node in nodes for worker in node.workers}
    for finding in findings:
        node = node_of[finding.worker]
        if finding.silent or finding.unreachable:
            cause = f"workers here cannot reach worker {finding.peer} of the cluster"
            proof.faults.setdefault(node.name, DaskSlurmError(cause, _link_fix(mode)))
        elif finding.device_error and mode != "tcp":
            cause = f"UCX cannot move GPU memory to worker {finding.peer}: {finding.device_error}"
            proof.faults.setdefault(node.name, DaskSlurmError(cause, CUDA_FIX))
        elif mode == "ib" and not finding.same_host and not finding.lanes:
            proof.warnings.append(f"RDMA NOT PROVEN on {node.name}: UCX does not tell which lanes it uses")
        elif mode == "ib" and not finding.same_host and not _rdma_lanes(finding):
            if by_auto:
                proof.warnings.append(f"NO RDMA on {node.name}: {_no_rdma(finding, node)}")
            else:
                proof.faults.setdefault(node.name, _no_rdma(finding, node))
    if len(nodes) == 1 and (lanes := describe_lanes([finding for finding in findings if not finding.same_host])):
        proof.link = f"UCX {lanes}"
    proof.gpu_memory_moved |= any(finding.device_moved for finding in findings)


def _gpu_faults(
    findings: Sequence[Finding], node_of: dict[str, NodePlan], gpus: Counter[tuple[str, str]]
) -> dict[str, DaskSlurmError]:
    faults = {}
    for finding in findings:
        node = node_of[finding.worker].name
        if finding.gpu_error:
            cause = f"a worker cannot use its GPU: {finding.gpu_error}"
            faults[node] = DaskSlurmError(cause, "check `nvidia-smi` there, or pass --device cpu")
        elif gpus[node, finding.gpu] > 1:
            fix = "look for a preload or a variable that sets CUDA_VISIBLE_DEVICES or starts CUDA early"
            faults[node] = DaskSlurmError("two workers are on the same GPU", fix)
    return faults


def _link_fix(mode: str) -> str:
    return f"{_FIREWALL}; {_RAILS}" if mode == "ib" else _FIREWALL


def _link_faults(findings: Sequence[Finding], node_of: dict[str, NodePlan], mode: str) -> dict[str, DaskSlurmError]:
    faults = {}
    fix = _link_fix(mode)
    for finding in findings:
        node = node_of[finding.worker].name
        if finding.silent:
            advice = fix if mode == "tcp" else f"see the log for UCX's errors; {fix}"
            faults[node] = DaskSlurmError("the scheduler cannot reach the workers here", advice)
        elif finding.unreachable and finding.peer:
            cause = f"workers on {node} cannot reach the workers here"
            faults.setdefault(node_of[finding.peer].name, DaskSlurmError(cause, fix))
        elif finding.device_error and mode != "tcp":
            faults[node] = DaskSlurmError(f"UCX cannot move GPU memory: {finding.device_error}", CUDA_FIX)
    return faults


def _rdma_lanes(finding: Finding) -> list[tuple[str, ...]]:
    """Return the RDMA lanes that carry data. Beside a connected transport, ud only sets connections up."""
    lanes = [lane for lane in finding.lanes if _RDMA.fullmatch(lane[0])]
    return [lane for lane in lanes if not lane[0].startswith("ud")] or lanes


def describe_lanes(findings: Sequence[Finding], between_nodes: bool = True) -> str:
    """Name the transports and devices. Between nodes, skip CUDA's lanes, which UCX lists but cannot use."""
    devices: dict[str, set[str]] = {}
    for finding in findings:
        for transport, device in _rdma_lanes(finding) or finding.lanes:
            if not (between_nodes and transport.startswith("cuda")):
                devices.setdefault(transport, set()).add(device)
    return " and ".join(f"{name} on {', '.join(text.few(sorted(devices[name]), 4))}" for name in sorted(devices))


def _no_rdma(finding: Finding, node: NodePlan) -> DaskSlurmError:
    cause = f"UCX connects to other nodes by {describe_lanes([finding])}, with no RDMA lane"
    if node.ucx_libraries and os.path.basename(os.path.dirname(os.path.dirname(finding.library))) == "libucx":
        fix = f"the UCX in {node.ucx_libraries} did not load, and PyPI's took its place: run its ucx_info -d"
    else:
        fix = "unset UCX_TLS and UCX_NET_DEVICES; `ucx_info -d` must list rc_verbs or rc_mlx5 on every node"
    return DaskSlurmError(cause, fix)


def _describe_link(nodes: Sequence[NodePlan], findings: Sequence[Finding], mode: str) -> str:
    if mode == "tcp":
        return f"tcp on {', '.join(text.few(sorted({node.interfaces[0] for node in nodes}), 3))}"
    if not (lanes := describe_lanes(findings, between_nodes=len(nodes) > 1)):
        alone = not any(finding.peer for finding in findings)
        return f"UCX, transport not verified ({'one worker' if alone else 'UCX does not tell'})"
    if len(nodes) == 1:
        return f"UCX {lanes}, RDMA not verified (one node)" if mode == "ib" else f"UCX {lanes}"
    unknown = sum(not finding.lanes for finding in findings)
    return f"UCX {lanes}" + (f", not verified for {text.count(unknown, 'worker')}" if unknown else "")
