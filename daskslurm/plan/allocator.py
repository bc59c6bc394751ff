"""How glibc's allocator starts in workers, and whether they may keep freed memory."""

from collections.abc import Sequence

from daskslurm.node.facts import NodeFacts
from daskslurm.plan.model import ARENAS, WorkerShape
from daskslurm.settings.options import Settings

_TRIM, _TUNABLES = "MALLOC_TRIM_THRESHOLD_", "GLIBC_TUNABLES"
_KEEPING = ("trim_threshold", "mmap_threshold", "mmap_max", "top_pad")
_CPUS_OF_A_CORE, _HELPER_THREADS = 2, 8


def _users(node: NodeFacts, settings: Settings) -> dict[str, str]:
    return node.variables | settings.env | settings.worker_env


def keeps_memory(node: NodeFacts, settings: Settings) -> bool:
    """Not if the user has a say of their own in that."""
    users = _users(node, settings)
    chosen = (f"MALLOC_{name.upper()}_" in users or f"malloc.{name}" in users.get(_TUNABLES, "") for name in _KEEPING)
    return settings.tuning == "on" and not any(chosen)


def as_under_nanny(node: NodeFacts) -> dict[str, str]:
    return {_TRIM: node.variables.get(_TRIM, "65536")}


def arenas(node: NodeFacts, workers: Sequence[WorkerShape], settings: Settings) -> int:
    """For each worker, or 0 if that is not ours to say. A worker must reach each one to give its memory back."""
    users = _users(node, settings)
    if ARENAS in users or "malloc.arena_max" in users.get(_TUNABLES, "") or not keeps_memory(node, settings):
        return 0
    threads, cpus = max((worker.threads for worker in workers), default=1), node.cpus // (len(workers) or 1)
    if threads == 1 and cpus <= _CPUS_OF_A_CORE:
        return 1  # only the first holds blocks above 64 MiB, but several threads would queue for its lock
    return max(threads, cpus) + _HELPER_THREADS
