"""Turn the bandwidth measurements into rows of `doctor`'s report."""

import statistics
from collections.abc import Sequence

from daskslurm.plan import proof
from daskslurm.plan.findings import Finding, Measurement

_SLOW = 0.5  # of the median link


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
