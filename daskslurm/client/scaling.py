"""The arguments of `Cluster.scale` and `Cluster.adapt`, and what `adapt` returns."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from daskslurm.errors import Mistakes, UsageError
from daskslurm.rundir.records import Size
from daskslurm.settings import kinds

_EQUIVALENTS = {
    **dict.fromkeys(["jobs", "cores", "memory"], "nodes"),
    **{f"{end}_{unit}": f"{end}_nodes" for end in ("minimum", "maximum") for unit in ("jobs", "cores", "memory")},
    **dict.fromkeys(["interval", "wait_count"], "idle_after"),
    "target_duration": "distributed.adaptive.target-duration in the cluster's Dask config",
    "worker_key": "nothing: jobs always leave whole",
}


def refuse(verb: str, others: Mapping[str, Any]) -> None:
    fixes = {name: f"its equivalent here is {ours}" for name, ours in _EQUIVALENTS.items()}
    Mistakes(UsageError(f"{verb} takes no {name}", fixes.get(name, "leave it out")) for name in others).raise_if_any()


def _count(value: object, name: str) -> int:
    return int(kinds.parse(kinds.whole(0), value, name))


def fixed_size(workers: object, nodes: object, others: Mapping[str, Any]) -> Size:
    refuse("scale", others)
    if (workers is None) == (nodes is None):
        raise UsageError("scale needs one size", "pass a number of workers, or nodes=")
    count = _count(workers, "the number of workers") if nodes is None else _count(nodes, "nodes")
    return Size(count, count, in_workers=nodes is None)


def adaptive_size(
    workers: tuple[Any, Any], nodes: tuple[Any, Any], idle_after: object, others: Mapping[str, Any]
) -> Size:
    """Return the size for `adapt`. `workers` and `nodes` are each a minimum and a maximum."""
    refuse("adapt", others)
    in_workers = nodes == (None, None)
    if not in_workers and (workers[0] or workers[1] not in (None, math.inf)):
        raise UsageError("adapt was given both workers and nodes", "pass minimum and maximum, or those for nodes")
    (least, most), unit = (workers, "") if in_workers else (nodes, "_nodes")
    minimum = _count(least or 0, f"minimum{unit}")
    maximum = None if most in (None, math.inf) else _count(most, f"maximum{unit}")
    if maximum is not None and minimum > maximum:
        raise UsageError(f"minimum{unit} is {minimum}, and maximum{unit} only {maximum}", "swap them")
    return Size(minimum, maximum, in_workers, kinds.parse(kinds.DURATION, idle_after, "idle_after"))


class Adaptive:
    """What `Cluster.adapt` returns, as in Dask. The adapting itself is done by the cluster's head."""

    def __init__(self, minimum: int, maximum: int | None, keep_size: Callable[[], object]) -> None:
        self.minimum, self.maximum = minimum, math.inf if maximum is None else maximum
        self.periodic_callback = True  # Dask's widget takes this to mean that the cluster adapts.
        self._keep_size = keep_size

    def stop(self) -> None:
        """Keep the size that the group has now."""
        if self.periodic_callback:
            self._keep_size()
        self.periodic_callback = False

    def _ipython_display_(self) -> None:
        """Show nothing for a cell that ends in `adapt()`."""
