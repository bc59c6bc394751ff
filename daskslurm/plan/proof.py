"""Which worker probes which before "ready", and what their findings prove."""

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
    transport: str = ""
    faults: dict[str, DaskSlurmError] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    ucx_fault: str = ""  # one of the faults, if all of them are UCX's, so that TCP may do better


def next_on(node: NodePlan, index: int) -> WorkerShape:
    return node.workers[(index + 1) % len(node.workers)]


def ring(nodes: Sequence[NodePlan]) -> list[Probe]:
    """Worker i calls worker i + 1 of the next node, which on a node with several NICs crosses rails."""
    probes = []
    for node, following in zip(nodes, [*nodes[1:], nodes[0]], strict=True):
        for index, worker in enumerate(node.workers):
            peer, neighbour = next_on(following, index), next_on(node, index)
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
    gpu_faults = _gpu_faults(findings, node_of, gpus)
    link_faults, warnings = _link_faults(findings, node_of, mode), []
    if mode == "ib" and len(nodes) > 1 and not link_faults:
        without_rdma = {
            node_of[finding.worker].name: _no_rdma(finding, node_of[finding.worker])
            for finding in findings
            if finding.lanes and not _rdma_lanes(finding)
        }
        if chosen_by_auto:
            causes = text.fold({name: str(error) for name, error in without_rdma.items()})
            warnings += [f"NO RDMA on {hosts}: {cause}" for hosts, cause in causes]
        else:
            link_faults = without_rdma
        if unknown := [node_of[finding.worker].name for finding in findings if not finding.lanes]:
            cause = "UCX does not tell which lanes it uses, so data may travel over TCP"
            warnings.append(f"RDMA NOT PROVEN on {text.hosts(unknown)}: {cause}; `daskslurm doctor --bandwidth` shows")
    if mode == "tcp":  # the job may never move an object of RMM's
        causes = text.fold({node_of[one.worker].name: one.device_error for one in findings if one.device_error})
        warnings += [f"GPU memory cannot be moved on {hosts}: {cause}" for hosts, cause in causes]
    proof = Proof(_transport(nodes, findings, mode), link_faults | gpu_faults, warnings)
    if mode != "tcp" and link_faults and not gpu_faults:
        proof.ucx_fault = ": ".join(text.fold({name: error.cause for name, error in link_faults.items()})[0])
    if gpu_workers := sum(bool(worker.gpu) for node in nodes for worker in node.workers):
        distinct = len(gpus) == gpu_workers
        proof.transport += f", {text.count(gpu_workers, 'distinct GPU')}" if distinct else ", GPUs not verified"
    if any(finding.device_moved for finding in findings) and not any(finding.device_error for finding in findings):
        proof.transport += ", GPU memory moved intact"
    return proof


def outward(nodes: Sequence[NodePlan]) -> list[Probe]:
    """In a job that joins, one worker of each node calls a worker of another job."""
    return [Probe(node.workers[0].name, None, gpu=False, cuda=node.workers[0].is_cuda) for node in nodes]


def judge_outward(
    proof: Proof, nodes: Sequence[NodePlan], findings: Sequence[Finding], mode: str, by_auto: bool
) -> None:
    """Add what those calls found to the proof of the job's own nodes."""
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
        proof.transport = "".join([f"UCX {lanes}", *re.findall(r", (?:\d+ distinct GPU|GPU)[^,]*", proof.transport)])
    moved = ", GPU memory moved intact"
    if any(finding.device_moved for finding in findings) and moved not in proof.transport:
        proof.transport += moved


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
    """Data goes over a connected transport where there is one; ud then only sets connections up."""
    lanes = [lane for lane in finding.lanes if _RDMA.fullmatch(lane[0])]
    return [lane for lane in lanes if not lane[0].startswith("ud")] or lanes


def describe_lanes(findings: Sequence[Finding], between_nodes: bool = True) -> str:
    """A connection between nodes may list CUDA's lanes too, though they do not leave a node."""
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


def _transport(nodes: Sequence[NodePlan], findings: Sequence[Finding], mode: str) -> str:
    if mode == "tcp":
        return f"tcp on {', '.join(text.few(sorted({node.interfaces[0] for node in nodes}), 3))}"
    if not (lanes := describe_lanes(findings, between_nodes=len(nodes) > 1)):
        alone = not any(finding.peer for finding in findings)
        return f"UCX, transport not verified ({'one worker' if alone else 'UCX does not tell'})"
    if len(nodes) == 1:
        return f"UCX {lanes}, RDMA not verified (one node)" if mode == "ib" else f"UCX {lanes}"
    unknown = sum(not finding.lanes for finding in findings)
    return f"UCX {lanes}" + (f", not verified for {text.count(unknown, 'worker')}" if unknown else "")
