"""Dask's shuffles keep their rows on workers outside of any task's result."""

from collections.abc import Iterable
from typing import Any

import distributed
from distributed.scheduler import TaskState, WorkerState

from daskslurm.scheduler.jobs import JobWorkers, has_resources, job_of


def involving(scheduler: distributed.Scheduler, workers: Iterable[WorkerState]) -> list[str]:
    plugin: Any = scheduler.plugins.get("shuffle")
    addresses = {worker.address for worker in workers}
    active = plugin.active_shuffles if plugin else {}
    return [name for name, shuffle in active.items() if addresses & shuffle.participating_workers]


def tasks_of(scheduler: distributed.Scheduler, shuffle: str) -> list[TaskState]:
    barrier = scheduler.tasks.get(f"shuffle-barrier-{shuffle}")
    return [*barrier.dependencies, barrier, *barrier.dependents] if barrier else []


def restrict_to_staying_workers(scheduler: distributed.Scheduler, jobs: JobWorkers) -> None:
    """Keep shuffles off workers that are leaving, or that their tasks cannot run on. Dask would use them all."""
    from distributed.shuffle._core import barrier_key

    plugin: Any = scheduler.plugins.get("shuffle")
    if not plugin:
        return
    spread = plugin._calculate_worker_for

    def spread_over_staying_workers(spec: Any) -> Any:
        barrier = scheduler.tasks[barrier_key(spec.id)]
        given = barrier.worker_restrictions
        output = next(iter(barrier.dependents), barrier)
        able = [worker for worker in scheduler.workers.values() if has_resources(worker, output)]
        staying = [worker for worker in able if not jobs.is_held(worker) and job_of(worker) not in jobs.suspended]
        barrier.worker_restrictions = given or {worker.address for worker in staying or able}
        try:
            return spread(spec)
        finally:
            barrier.worker_restrictions = given

    plugin._calculate_worker_for = spread_over_staying_workers
