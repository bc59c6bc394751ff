"""Dask's shuffles, which keep their rows on workers outside of any task's result."""

from collections.abc import Iterable
from typing import Any

import distributed
from distributed.scheduler import TaskState, WorkerState

from daskslurm.runtime.members import Members, has_resources


def involving(scheduler: distributed.Scheduler, workers: Iterable[WorkerState]) -> list[str]:
    plugin: Any = scheduler.plugins.get("shuffle")
    addresses = {worker.address for worker in workers}
    active = plugin.active_shuffles if plugin else {}
    return [name for name, shuffle in active.items() if addresses & shuffle.participating_workers]


def tasks_of(scheduler: distributed.Scheduler, shuffle: str) -> list[TaskState]:
    barrier = scheduler.tasks.get(f"shuffle-barrier-{shuffle}")
    return [*barrier.dependencies, barrier, *barrier.dependents] if barrier else []


def keep_to_members(scheduler: distributed.Scheduler, members: Members) -> None:
    """Dask spreads a shuffle over all workers, even those that are leaving or that its tasks cannot run on."""
    from distributed.shuffle._core import barrier_key

    plugin: Any = scheduler.plugins.get("shuffle")
    if not plugin:
        return
    spread = plugin._calculate_worker_for

    def spread_over_members(spec: Any) -> Any:
        barrier = scheduler.tasks[barrier_key(spec.id)]
        given, output = barrier.worker_restrictions, next(iter(barrier.dependents), barrier)
        able = [worker for worker in scheduler.workers.values() if has_resources(worker, output)]
        staying = [worker for worker in able if not members.is_held(worker)]
        barrier.worker_restrictions = given or {worker.address for worker in staying or able}
        try:
            return spread(spec)
        finally:
            barrier.worker_restrictions = given

    plugin._calculate_worker_for = spread_over_members
