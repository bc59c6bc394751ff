"""How glibc's allocator starts in workers, and whether they may keep freed memory."""

from collections.abc import Sequence

from daskslurm.node.facts import NodeFacts
from daskslurm.plan.model import ONE_ARENA, TUNABLES, WorkerShape
from daskslurm.settings.options import Settings

_TRIM = "MALLOC_TRIM_THRESHOLD_"
_KEEPING = ("trim_threshold", "mmap_threshold", "mmap_max", "top_pad")


def _users(node: NodeFacts, settings: Settings) -> dict[str, str]:
    return node.variables | settings.env | settings.worker_env


def keeps_memory(node: NodeFacts, settings: Settings) -> bool:
    """Not if the user has a say of their own in that."""
    users = _users(node, settings)
    chosen = (f"MALLOC_{name.upper()}_" in users or f"malloc.{name}" in users.get(TUNABLES, "") for name in _KEEPING)
    return settings.tuning == "on" and not any(chosen)


def as_under_nanny(node: NodeFacts) -> dict[str, str]:
    return {_TRIM: node.variables.get(_TRIM, "65536")}


def for_workers(node: NodeFacts, workers: Sequence[WorkerShape], settings: Settings) -> dict[str, str]:
    """Only the first arena holds blocks above 64 MiB. Several threads would queue for its lock, though."""
    users = _users(node, settings)
    narrow = all(worker.threads == 1 for worker in workers)
    free = TUNABLES not in users and "MALLOC_ARENA_MAX" not in users
    return {TUNABLES: ONE_ARENA} if narrow and free and keeps_memory(node, settings) else {}
