"""Tasks that wait for a resource move to workers that have it free.

Dask gives every such task to a worker at once, and steals only from workers whose threads are all in use. So the
workers of a job that arrives later would stay idle.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import distributed
from distributed.scheduler import TaskState, WorkerState

from daskslurm.scheduler.jobs import is_pinned


def spread_waiting_tasks(scheduler: distributed.Scheduler) -> None:
    stealing: Any = scheduler.extensions.get("stealing")
    if not stealing or stealing.in_flight or not scheduler.idle:
        return
    # A worker's `used_resources` does not follow stolen tasks.
    used: dict[WorkerState, Counter[str]] = {worker: Counter() for worker in scheduler.workers.values()}
    for worker in used:
        for task in worker.processing:
            if task.resource_restrictions:
                used[worker].update(task.resource_restrictions)
    threads = {worker: worker.nthreads - len(worker.processing) for worker in scheduler.idle.values()}

    def fits(task: TaskState, worker: WorkerState) -> bool:
        needs = (task.resource_restrictions or {}).items()
        return threads[worker] > 0 and all(
            used[worker][name] + need <= worker.resources.get(name, 0) for name, need in needs
        )

    def is_short_of(worker: WorkerState, names: Iterable[str]) -> bool:
        return any(used[worker][name] > worker.resources.get(name, 0) for name in names)

    for victim in used:
        if not is_short_of(victim, victim.resources):
            continue
        waiting = [
            task for task in victim.processing if task not in victim.executing and not (is_pinned(task) or task.actor)
        ]
        no_room = set()
        # A worker starts its tasks by priority, so the last are the least likely to have started.
        for task in sorted(waiting, key=lambda task: task.priority or (), reverse=True):
            needs = task.resource_restrictions or {}
            if tuple(needs.items()) in no_room or not is_short_of(victim, needs):
                continue
            if thief := next((worker for worker in threads if fits(task, worker)), None):
                stealing.move_task_request(task, victim, thief)
                used[victim].subtract(needs)
                used[thief].update(needs)
                threads[thief] -= 1
            else:
                no_room.add(tuple(needs.items()))
