"""The scheduler measures what its tasks need, and what each job holds."""

import itertools
import math
from collections import defaultdict

import dask
import distributed
from dask.utils import parse_timedelta
from distributed.scheduler import TaskState, WorkerState

from daskslurm.protocol.roles import Demand, JobLoad, Need
from daskslurm.scheduler.jobs import JobWorkers, has_gpu, has_resources, is_pinned
from daskslurm.scheduler.loadable import Loadable

_SAMPLE = 200


def resources_of(task: TaskState) -> tuple[str, ...]:
    return tuple(sorted(task.resource_restrictions or ()))


def measure(scheduler: distributed.Scheduler, jobs: JobWorkers, loadable: Loadable, client_waits: bool) -> Demand:
    target = parse_timedelta(dask.config.get("distributed.adaptive.target-duration")) or 1
    threads: dict[tuple[str, ...], float] = defaultdict(float)

    widths: dict[tuple[tuple[str, float], ...], float] = {(): 1}

    def count(task: TaskState, times: float = 1) -> None:
        """Add a task's demand, which is at most the threads that it keeps from other tasks, however long it is."""
        amounts = tuple((task.resource_restrictions or {}).items())
        if amounts not in widths:
            widths[amounts] = _threads_taken(scheduler, task)
        prefix = task.prefix
        seconds = prefix.duration_average
        if seconds < 0:
            seconds = max(2 * prefix.max_exec_time, scheduler.UNKNOWN_TASK_DURATION)
        threads[resources_of(task)] += times * widths[amounts] * min(1, seconds / target)

    unrunnable = [task for task in scheduler.unrunnable if not is_pinned(task)]
    stuck = set(map(resources_of, unrunnable))
    if (scheduler.queued or client_waits) and not scheduler.running:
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
    configured = tuple(dask.config.get("distributed.worker.resources", None) or ())
    return Demand(needs, {job: _load(jobs.of(job), loadable) for job in jobs.workers}, configured)


def _threads_taken(scheduler: distributed.Scheduler, task: TaskState) -> float:
    """Return a worker's threads, divided by the number of such tasks that its resources let it run at once."""
    worker = next((one for one in scheduler.workers.values() if has_resources(one, task)), None)
    if not worker:
        return 1
    amounts = (task.resource_restrictions or {}).items()
    at_once = min(
        [worker.nthreads, *(int(worker.resources[name] / amount + 1e-9) for name, amount in amounts if amount > 0)]
    )
    return worker.nthreads / max(1, at_once)


def _too_large(scheduler: distributed.Scheduler, tasks: list[TaskState]) -> dict[tuple[str, ...], str]:
    found = {}
    for amounts, task in {tuple((task.resource_restrictions or {}).items()): task for task in tasks}.items():
        alike = [one for one in scheduler.workers.values() if all(name in one.resources for name, _ in amounts)]
        if alike and not any(has_resources(one, task) for one in alike):
            found[resources_of(task)] = ", ".join(f"{name}={amount:g}" for name, amount in amounts)
    return found


def _load(workers: list[WorkerState], loadable: Loadable) -> JobLoad:
    # A user's sizeof may return a float.
    held = int(sum(max(worker.nbytes, bool(worker.has_what)) for worker in workers))
    coarse = max(0, held.bit_length() - 5)  # Without rounding, every result would cause a message.
    some = (task for one in workers if has_gpu(one) for task in itertools.islice(one.has_what, _SAMPLE))
    resources = tuple(sorted({name for one in workers for name in one.resources}))
    busy = any(one.processing for one in workers)
    return JobLoad(busy, held >> coarse << coarse, any(map(loadable.needs_gpu, some)), resources)
