"""From a group's target size, its work and its jobs to the jobs that it should gain and lose."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from daskslurm.head.autoscale.state import Capacity, Job
from daskslurm.rundir.records import JobState, Size

_KEPT_FIRST = (JobState.RUNNING, JobState.DRAINING, JobState.JOINING, JobState.QUEUED, JobState.SUBMITTING)


@dataclass(frozen=True)
class Work:
    """What a group has to do."""

    threads: int = 0
    data: float = 0  # that no other group has room for
    busy: Collection[Job] = ()  # the jobs that run its tasks


@dataclass
class Decision:
    needed: list[Job] = field(default_factory=list)
    release: list[Job] = field(default_factory=list)  # to cancel or drain
    missing: int = 0  # jobs


def _count(size: Size, capacity: Capacity) -> int:
    return capacity.workers if size.in_workers else capacity.nodes


def _is_wanted(size: Size, work: Work, have: Capacity, more: Capacity) -> bool:
    """Return whether to add `more`. Jobs are whole, so the minimum is rounded up and the maximum down, but not to 0."""
    if _count(size, have) < size.minimum:
        return True
    if size.idle_after is None or (have.threads >= work.threads and have.memory >= work.data):
        return False
    if size.maximum is None:
        return True
    return _count(size, have + more) <= size.maximum or (size.maximum > 0 and not have.nodes)


def decide(
    size: Size,
    work: Work,
    first: Capacity,
    jobs: Sequence[Job],
    new_job: Capacity,
    now: float,
    most_new: int,
    expiring: Collection[Job] = (),
) -> Decision:
    """Decide on `jobs`, which are oldest first and include those that drain by choice.

    `first` is the first job's share of the group. The `expiring` jobs are near their time limit, and get replaced.
    """

    def capacity(job: Job) -> Capacity:
        return job.capacity or replace(new_job, nodes=job.nodes)

    def stays(job: Job) -> bool:
        return now < job.stays_until

    def priority(job: Job) -> tuple[int, bool, bool, float]:
        return _KEPT_FIRST.index(job.state), not stays(job), job not in work.busy, -job.needed_at

    decision, spare = Decision(), []
    planned = running = first
    for job in sorted((job for job in jobs if job not in expiring), key=priority):
        if _is_wanted(size, work, planned, capacity(job)):
            decision.needed.append(job)
            planned += capacity(job)
            if job.state is JobState.RUNNING:
                running += capacity(job)
        else:
            spare.append(job)

    kept = planned
    for job in spare:
        if job.state is JobState.DRAINING or stays(job):
            continue
        over_maximum = size.maximum is not None and _count(size, kept + capacity(job)) > size.maximum
        idle = job not in work.busy and now - job.needed_at >= (size.idle_after or 0)
        if size.idle_after is None or over_maximum or idle:
            decision.release.append(job)
        else:
            kept += capacity(job)

    # No job is submitted while one is spare, so that none is released only to be asked for again.
    while not spare and decision.missing < most_new and _is_wanted(size, work, planned, new_job):
        decision.missing += 1
        planned += new_job

    # The newest of the expiring jobs work on until their replacements have come.
    for job in reversed([job for job in jobs if job in expiring and job.state is JobState.RUNNING]):
        kept_idle = size.idle_after is not None and not planned.nodes and now - job.needed_at < size.idle_after
        if _is_wanted(size, work, running, capacity(job)):
            decision.needed.append(job)
            running += capacity(job)
        elif not stays(job) and not kept_idle:
            decision.release.append(job)
    return decision
