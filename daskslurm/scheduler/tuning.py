"""These changes make the scheduler faster, and change no result."""

import gc
from typing import Any

import distributed
from distributed import versions

# With Python's own threshold, the collector visits every task again and again while a large graph arrives.
# It still runs with this one, so garbage that has cycles stays bounded.
_YOUNG_OBJECTS = 20_000
_DASKS_SATURATION, _DEEP_SATURATION = 1.1, 8
_TINY_SECONDS, _TINY_BYTES = 0.002, 2**16
_MOST_RECENT_SECONDS = 0.05
_LEAST_SAMPLES = 100


def apply(scheduler: distributed.Scheduler) -> None:
    gc.set_threshold(_YOUNG_OBJECTS)
    scheduler.add_plugin(_SendAtOnce())
    scheduler.add_plugin(_DistinctVersions())
    if scheduler.WORKER_SATURATION == _DASKS_SATURATION:
        _batch_tiny_tasks(scheduler)


def _batch_tiny_tasks(scheduler: distributed.Scheduler) -> None:
    """Let workers hold more tasks while the queue has only tiny ones, so that each message carries several."""
    dequeue = scheduler.stimulus_queue_slots_maybe_opened

    def adjust_and_dequeue(*, stimulus_id: str) -> None:
        saturation = _DEEP_SATURATION if _has_only_tiny_tasks_queued(scheduler) else _DASKS_SATURATION
        if saturation != scheduler.WORKER_SATURATION:
            scheduler.WORKER_SATURATION = saturation
            for worker in scheduler.workers.values():
                scheduler.check_idle_saturated(worker)
        dequeue(stimulus_id=stimulus_id)

    scheduler.stimulus_queue_slots_maybe_opened = adjust_and_dequeue  # type: ignore[method-assign]


def _has_only_tiny_tasks_queued(scheduler: distributed.Scheduler) -> bool:
    if len(scheduler.queued) <= _DEEP_SATURATION * scheduler.total_nthreads:  # Dask spreads the last ones as usual.
        return False
    task = scheduler.queued.peek()
    group = task.group
    # Cancelled tasks count here too, and lower the means. So the recent durations are checked as well.
    finished = group.states["memory"] + group.states["released"] + group.states["forgotten"]
    return (
        group.states["queued"] == len(scheduler.queued)
        and finished >= _LEAST_SAMPLES
        and group.duration < _TINY_SECONDS * finished
        and group.nbytes_total < _TINY_BYTES * finished
        and 0 <= task.prefix.duration_average < _MOST_RECENT_SECONDS
        and not task.prefix.suspicious  # Dask blames a worker's death on all the tasks that it holds.
        # Dependents bypass the queue, and may have large results. Only one that needs a whole batch cannot pile up.
        and all(len(dependent.dependencies) >= _DEEP_SATURATION for dependent in task.dependents)
    )


class _SendAtOnce(distributed.SchedulerPlugin):
    """Sends messages to a worker at once, where Dask waits 5 ms to gather more.

    A worker holds only a few tasks at a time, so with short ones it would stand idle for most of that wait.
    Whatever one turn of the event loop has to say still goes as one batch.
    """

    name = "daskslurm-send-at-once"

    def add_worker(self, scheduler: distributed.Scheduler, worker: str) -> None:
        if stream := scheduler.stream_comms.get(worker):
            stream.interval = 0


class _DistinctVersions(distributed.SchedulerPlugin):
    """Has Dask compare a newcomer's packages with each distinct set among the workers, and not with each worker."""

    name = "daskslurm-distinct-versions"

    def __init__(self) -> None:
        self._holders: dict[str, set[str]] = {}  # the workers' addresses, by their packages and versions
        self._compare_with_all = versions.error_message
        versions.error_message = self._compare

    def _compare(self, scheduler: Any, workers: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        examples = (next(iter(addresses)) for addresses in self._holders.values() if addresses)
        return self._compare_with_all(
            scheduler, {one: workers[one] for one in examples if one in workers}, *args, **kwargs
        )

    def add_worker(self, scheduler: distributed.Scheduler, worker: str) -> None:
        self._holders.setdefault(repr(scheduler.workers[worker].versions.get("packages")), set()).add(worker)

    def remove_worker(self, scheduler: distributed.Scheduler, worker: str, **kwargs: Any) -> None:
        for addresses in self._holders.values():
            addresses.discard(worker)
