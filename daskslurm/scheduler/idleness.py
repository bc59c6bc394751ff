"""The scheduler works out why threads run no task. Where it cannot tell, it names no cause."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import distributed
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from daskslurm.rundir.journal import Interval, Losses, TaskTotals

# The scheduler is the limit if it is saturated, or if it is busy with tasks that come this fast and are this short.
_TASKS_A_THREAD_SECOND, _SHORT_TASK = 10, 0.01
_BUSY, _SATURATED = 0.2, 0.8  # of one CPU
# A straggler has run this many times as long as the usual task, and as many have finished for each that still runs.
_STRAGGLING = 4
_SPILL_STEPS = ("disk-write", "disk-read")
_CODING_STEPS = ("serialize", "deserialize", "compress", "decompress")


@dataclass(frozen=True)
class CpuUse:
    """The number of CPUs that a node's workers use, and the number of their threads that wait for one."""

    used: float
    queued: float


@dataclass(frozen=True)
class Moment:
    scheduler: distributed.Scheduler
    nodes: Mapping[str, list[WorkerState]]
    cpu_use: Mapping[str, CpuUse]
    running: list[tuple[float, TaskState]]  # with their seconds so far, the longest first
    finished: Mapping[str, TaskTotals]  # by name, since the scheduler last had no task


def node_of(worker: WorkerState) -> str:
    """Return the worker's node, which in a further job is NODE@JOB."""
    return str(worker.extra.get("node") or worker.host)


def add_reported(lost: Losses, worker: WorkerState, digests: Mapping[Any, float]) -> None:
    """Add the times in a worker's heartbeat. They may overlap with tasks, so they are only upper bounds."""
    for key, seconds in digests.items():
        if not isinstance(key, tuple) or key[-1] != "seconds" or key[0] == "p2p":
            continue
        activity, step = key[0], key[-2]
        if step in _SPILL_STEPS or (step in _CODING_STEPS and activity in ("execute", "memory-monitor")):
            lost.spilling += seconds * worker.nthreads
        elif activity == "gather-dep":
            lost.fetching += seconds * worker.nthreads
        elif activity == "execute" and str(step).startswith("p2p") and not str(step).endswith("-cpu"):
            lost.shuffling += seconds


def add_sampled(interval: Interval, moment: Moment, elapsed: float, scheduler_cpu: float) -> None:
    """Put the whole of the elapsed time down to what holds threads up at this moment."""
    lost, scheduler = interval.lost, moment.scheduler
    workers = scheduler.workers.values()
    threads = sum(one.nthreads for one in workers)
    paused = (one for one in workers if one.status is Status.paused)
    lost.spilling += elapsed * sum(max(0, one.nthreads - len(one.executing)) for one in paused)
    done, busy = interval.of_tasks("done"), interval.of_nodes("busy")
    tasks_are_short = done > _TASKS_A_THREAD_SECOND * threads * elapsed and busy < _SHORT_TASK * done
    is_saturated = interval.left and scheduler_cpu > _SATURATED * elapsed
    if is_saturated or (tasks_are_short and scheduler_cpu > _BUSY * elapsed):
        lost.scheduler += max(0, threads * elapsed - busy)
        return
    occupied = sum(_occupied(own, moment.cpu_use.get(node)) for node, own in moment.nodes.items())
    unfed = elapsed * max(0, threads - occupied - len(scheduler.queued) - len(scheduler.unrunnable))
    if not interval.left:
        lost.no_tasks += unfed
    elif any(task.prefix.name == "shuffle-barrier" for _, task in moment.running):
        lost.fetching += unfed
    elif unfed and _has_straggler(moment, threads):
        lost.stragglers += unfed
        interval.straggler = moment.running[0][1].prefix.name
    else:
        lost.few_tasks += unfed


def _occupied(workers: list[WorkerState], use: CpuUse | None) -> float:
    """Return the threads that a node's tasks need. One task may use many CPUs, as XGBoost's and an MPI program do."""
    tasks, threads = sum(len(one.processing) + len(one.actors) for one in workers), sum(one.nthreads for one in workers)
    cpus = min(threads, use.used + use.queued) if use else 0
    return max(tasks, cpus) if tasks or cpus > threads / 2 else 0


def _has_straggler(moment: Moment, threads: int) -> bool:
    """Return whether the longest task is far slower than many others that have its name or were ready with it."""
    if not moment.running:
        return False
    seconds, task = moment.running[0]
    peers = [totals for name, totals in moment.finished.items() if name == task.prefix.name or not task.dependencies]
    count, total = sum(one.done for one in peers), sum(one.seconds for one in peers)
    return count >= max(_STRAGGLING * len(moment.running), 2 * threads) and seconds > _STRAGGLING * total / count
