"""Which links `doctor` measures, and what it says of them."""

import statistics
from collections.abc import Sequence

from daskslurm.plan import proof
from daskslurm.plan.findings import Finding, Measurement
from daskslurm.plan.model import NodePlan

_SLOW = 0.5  # of the median link


def to_measure(nodes: Sequence[NodePlan]) -> list[Measurement]:
    """From each node's first worker: host memory to the next node, and GPU memory there and to its neighbour."""
    node_of = {worker.name: node.name for node in nodes for worker in node.workers}
    firsts = {node.workers[0].name for node in nodes}
    wanted = []
    for probe in proof.ring(nodes):
        if probe.worker in firsts and probe.peer:
            for peer, device in [(probe.peer, False), *((peer, True) for peer in probe.gpu_peers)]:
                wanted.append(Measurement(probe.worker, peer, device, node_of[probe.worker] == node_of[peer]))
    return wanted


def host_links(measured: Sequence[Measurement]) -> list[dict[str, object]]:
    links = [one for one in measured if not one.device]
    return [{"from": _node(one.worker), "to": _node(one.peer), **_figures(one, links)} for one in links]


def gpu_links(measured: Sequence[Measurement], mode: str) -> list[dict[str, object]]:
    links = sorted((one for one in measured if one.device), key=lambda one: not one.same_node)
    return [
        {
            "from": one.worker,
            "to": one.peer,
            "same_node": one.same_node,
            "transport": _gpu_transport(one, mode),
            **_figures(one, [other for other in links if other.same_node == one.same_node]),
        }
        for one in links
    ]


def _node(worker: str) -> str:
    return worker.rpartition("-")[0]


def _figures(link: Measurement, alike: Sequence[Measurement]) -> dict[str, object]:
    usual = statistics.median_high(one.rate for one in alike)
    slow = not link.rate or link.rate < _SLOW * usual
    return {"bytes_per_second": round(link.rate), "slow": slow, "lanes": link.lanes, "error": link.error or None}


def _gpu_transport(link: Measurement, mode: str) -> str:
    if mode == "tcp":
        return "tcp, through host memory"
    if link.same_node and link.peer_access and any(transport == "cuda_ipc" for transport, _ in link.lanes):
        return "UCX cuda_ipc"
    lanes = proof.describe_lanes([Finding(link.worker, lanes=link.lanes)])
    return f"UCX {lanes}" if lanes else "UCX, which does not tell its lanes"
