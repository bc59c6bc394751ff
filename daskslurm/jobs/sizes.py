"""From the arguments of `Cluster.scale` and `Cluster.adapt` to a size."""

import math
from collections.abc import Mapping
from typing import Any

from daskslurm.errors import UsageError
from daskslurm.rundir.records import Size
from daskslurm.settings import kinds

_EQUIVALENTS = {
    **dict.fromkeys(["jobs", "cores", "memory"], "nodes"),
    **{f"{end}_{unit}": f"{end}_nodes" for end in ("minimum", "maximum") for unit in ("jobs", "cores", "memory")},
    **dict.fromkeys(["interval", "wait_count"], "idle_after"),
    "target_duration": "distributed.adaptive.target-duration in the cluster's Dask config",
    "worker_key": "nothing: jobs always leave whole",
}


def _refuse(verb: str, others: Mapping[str, Any]) -> None:
    for name in others:
        fix = f"its equivalent here is {_EQUIVALENTS[name]}" if name in _EQUIVALENTS else "leave it out"
        raise UsageError(f"{verb} takes no {name}", fix)


def _count(value: object, name: str) -> int:
    return int(kinds.parse(kinds.whole(0), value, name))


def fixed(workers: object, nodes: object, others: Mapping[str, Any]) -> Size:
    _refuse("scale", others)
    if (workers is None) == (nodes is None):
        raise UsageError("scale needs one size", "pass a number of workers, or nodes=")
    count = _count(workers, "the number of workers") if nodes is None else _count(nodes, "nodes")
    return Size(count, count, in_workers=nodes is None)


def adaptive(workers: tuple[Any, Any], nodes: tuple[Any, Any], idle_after: object, others: Mapping[str, Any]) -> Size:
    """Each pair is the minimum and the maximum."""
    _refuse("adapt", others)
    in_workers = nodes == (None, None)
    if not in_workers and (workers[0] or workers[1] not in (None, math.inf)):
        raise UsageError("adapt was given both workers and nodes", "pass minimum and maximum, or those for nodes")
    (least, most), unit = (workers, "") if in_workers else (nodes, "_nodes")
    minimum = _count(least or 0, f"minimum{unit}")
    maximum = None if most in (None, math.inf) else _count(most, f"maximum{unit}")
    if maximum is not None and minimum > maximum:
        raise UsageError(f"minimum{unit} is {minimum}, and maximum{unit} only {maximum}", "swap them")
    return Size(minimum, maximum, in_workers, kinds.parse(kinds.DURATION, idle_after, "idle_after"))
