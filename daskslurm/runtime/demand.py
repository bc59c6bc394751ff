"""What the scheduler's tasks need, and what each job holds."""

import itertools
import math
from collections import defaultdict

import dask
import distributed
from dask.utils import parse_timedelta
from distributed.scheduler import TaskState, WorkerState

from daskslurm.plan.scaling import JobLoad, Need
from daskslurm.protocol.roles import Demand
from daskslurm.runtime.members import Members, has_resources, is_pinned

_SAMPLE = 200


def resources_of(task: TaskState) -> tuple[str, ...]:
    return tuple(sorted(task.resource_restrictions or ()))


def measure(scheduler: distributed.Scheduler, members: Members, scatter_waits: bool) -> Demand:
    target = parse_timedelta(dask.config.get("distributed.adaptive.target-duration")) or 1
    threads: dict[tuple[str, ...], float] = defaultdict(float)

    def count(task: TaskState, times: float = 1) -> None:
        """A task can use one thread at most, however long it is."""
        prefix = task.prefix
        seconds = prefix.duration_average
        if seconds < 0:
            seconds = max(2 * prefix.max_exec_time, scheduler.UNKNOWN_TASK_DURATION)
        threads[resources_of(task)] += times * min(1, seconds / target)

    unrunnable = [task for task in scheduler.unrunnable if not is_pinned(task)]
    stuck = set(map(resources_of, unrunnable))
    if (scheduler.queued or scatter_waits) and not scheduler.running:
        stuck.add(())
        threads[()] += 0
    for task in unrunnable:
        count(task)
    sample = list(itertools.islice(scheduler.queued, _SAMPLE))
    for task in sample:
        count(task, len(scheduler.queued) / len(sample))
    for worker in scheduler.workers.values():
        for task in worker.processing:
            count(task)
    too_large = _too_large(scheduler, unrunnable)
    needs = tuple(
        Need(names, max(1, math.ceil(threads[names] - 1e-6)), names in stuck, too_large.get(names, ""))
        for names in sorted(threads)
    )
    return Demand(needs, {job: _load(members, members.of(job)) for job in members.workers})


def _too_large(scheduler: distributed.Scheduler, tasks: list[TaskState]) -> dict[tuple[str, ...], str]:
    found = {}
    for amounts, task in {tuple((task.resource_restrictions or {}).items()): task for task in tasks}.items():
        alike = [one for one in scheduler.workers.values() if all(name in one.resources for name, _ in amounts)]
        if alike and not any(has_resources(one, task) for one in alike):
            found[resources_of(task)] = ", ".join(f"{name}={amount:g}" for name, amount in amounts)
    return found


def _load(members: Members, workers: list[WorkerState]) -> JobLoad:
    held = int(sum(max(worker.nbytes, bool(worker.has_what)) for worker in workers))  # a user's sizeof may be a float
    coarse = max(0, held.bit_length() - 5)  # or every result would be news
    some = (task for one in workers if members.is_cuda(one) for task in itertools.islice(one.has_what, _SAMPLE))
    return JobLoad(any(one.processing for one in workers), held >> coarse << coarse, any(map(members.is_on_gpu, some)))
