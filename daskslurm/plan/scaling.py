"""From a group's size, its work and its jobs to the jobs that it should gain and lose."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from daskslurm.rundir.records import JobState, Size

# Of a worker's limit. Above it Dask spills, and its own Adaptive asks for more workers.
FULL = 0.6


@dataclass(frozen=True)
class Need:
    """The tasks that wait or run, and that need the same resources."""

    resources: tuple[str, ...]
    threads: int  # that would finish them in Dask's target duration
    stuck: bool = False  # no worker that takes tasks can run them
    too_large: str = ""  # what one asks for, where workers have those resources, but none has that much


@dataclass(frozen=True)
class JobLoad:
    busy: bool = False
    held: int = 0  # the bytes of its results; at least 1 if it has any
    on_gpus: bool = False  # some of them can go only to a GPU worker


@dataclass(frozen=True)
class Capacity:
    nodes: int = 0
    workers: int = 0
    threads: int = 0
    memory: float = 0  # for results

    def __add__(self, other: "Capacity") -> "Capacity":
        return Capacity(
            self.nodes + other.nodes,
            self.workers + other.workers,
            self.threads + other.threads,
            self.memory + other.memory,
        )


@dataclass(frozen=True)
class Work:
    threads: int = 0
    data: float = 0  # that no other group has room for


@dataclass(frozen=True)
class Candidate:
    """One of the group's further jobs."""

    key: str
    state: JobState
    capacity: Capacity
    needed_at: float  # when it last had a task, or was part of the wanted size
    load: JobLoad = JobLoad()
    expiring: bool = False  # near its time limit, so it is to be replaced
    stays: bool = False  # it could not hand its data over a moment ago


@dataclass
class Decision:
    needed: list[str] = field(default_factory=list)
    release: list[str] = field(default_factory=list)  # cancel, or drain
    missing: int = 0  # jobs


def _count(size: Size, capacity: Capacity) -> int:
    return capacity.workers if size.in_workers else capacity.nodes


def _suffices(size: Size, work: Work, capacity: Capacity) -> bool:
    if _count(size, capacity) < size.minimum:
        return False
    return size.idle_after is None or (capacity.threads >= work.threads and capacity.memory >= work.data)


def _is_wanted(size: Size, work: Work, capacity: Capacity, more: Capacity) -> bool:
    """Jobs are whole, so the minimum is rounded up and the maximum down, but not to nothing."""
    if _suffices(size, work, capacity):
        return False
    if _count(size, capacity) < size.minimum or size.maximum is None:
        return True
    return _count(size, capacity + more) <= size.maximum or (size.maximum > 0 and not capacity.nodes)


_KEPT_FIRST = (JobState.RUNNING, JobState.DRAINING, JobState.JOINING, JobState.QUEUED, JobState.SUBMITTING)


def decide(
    size: Size, work: Work, first: Capacity, jobs: Sequence[Candidate], new_job: Capacity, now: float, most_new: int
) -> Decision:
    """`first` is the first job's share of the group. `jobs` are oldest first, with those that drain by choice."""
    decision, planned, running = Decision(), first, first
    spare = []
    order = sorted(
        jobs, key=lambda job: (_KEPT_FIRST.index(job.state), not job.stays, not job.load.busy, -job.needed_at)
    )
    for job in (job for job in order if not job.expiring):
        if _is_wanted(size, work, planned, job.capacity):
            decision.needed.append(job.key)
            planned += job.capacity
            running += job.capacity if job.state is JobState.RUNNING else Capacity()
        else:
            spare.append(job)
    # A job that is kept for now goes before a new one, so that none is released only to be asked for again.
    over = planned
    for job in spare:
        beyond = size.maximum is not None and _count(size, over + job.capacity) > size.maximum
        idle = not job.load.busy and now - job.needed_at >= (size.idle_after or 0)
        if job.state is JobState.DRAINING or job.stays:
            continue
        if size.idle_after is None or beyond or idle:
            decision.release.append(job.key)
        else:
            over += job.capacity
    while not spare and decision.missing < most_new and _is_wanted(size, work, planned, new_job):
        decision.missing += 1
        planned += new_job
    # The latest to expire work on, for as long as their replacements have not come.
    for job in reversed([job for job in jobs if job.expiring and job.state is JobState.RUNNING]):
        kept_idle = size.idle_after is not None and not planned.nodes and now - job.needed_at < size.idle_after
        if _is_wanted(size, work, running, job.capacity):
            decision.needed.append(job.key)
            running += job.capacity
        elif not job.stays and not kept_idle:
            decision.release.append(job.key)
    return decision


def room(memory_limit: float) -> float:
    """For results, on workers with this limit in all. 0 is no limit."""
    return memory_limit * FULL if memory_limit else math.inf
