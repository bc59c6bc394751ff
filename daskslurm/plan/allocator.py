"""Decide how glibc's allocator starts in workers, and whether they may keep freed memory."""

from collections.abc import Sequence

from daskslurm.node.facts import NodeFacts
from daskslurm.plan.model import ARENAS, WorkerShape
from daskslurm.settings.options import Settings

_TRIM = "MALLOC_TRIM_THRESHOLD_"
_TUNABLES = "GLIBC_TUNABLES"
_RETENTION_OPTIONS = ("trim_threshold", "mmap_threshold", "mmap_max", "top_pad")
_CPUS_OF_A_CORE = 2


def keeps_memory(node: NodeFacts, settings: Settings) -> bool:
    """Return whether workers keep freed memory. They do not if the user has tuned the allocator."""
    variables = node.worker_variables(settings)
    tunables = variables.get(_TUNABLES, "")
    chosen = any(f"MALLOC_{name.upper()}_" in variables or f"malloc.{name}" in tunables for name in _RETENTION_OPTIONS)
    return settings.tuning == "on" and not chosen


def has_one_arena(node: NodeFacts, workers: Sequence[WorkerShape], settings: Settings) -> bool:
    """Only glibc's main arena reuses blocks above 64 MiB, but several threads would queue for its lock."""
    variables = node.worker_variables(settings)
    if ARENAS in variables or "malloc.arena_max" in variables.get(_TUNABLES, "") or not keeps_memory(node, settings):
        return False
    return all(worker.threads == 1 for worker in workers) and node.cpus // (len(workers) or 1) <= _CPUS_OF_A_CORE


def environment(node: NodeFacts, workers: Sequence[WorkerShape], settings: Settings) -> dict[str, str]:
    """Return what Dask's nanny would set, unless workers keep memory and so set their own thresholds."""
    if not keeps_memory(node, settings):
        return {_TRIM: node.variables.get(_TRIM, "65536")}
    return {ARENAS: "1"} if has_one_arena(node, workers, settings) else {}
