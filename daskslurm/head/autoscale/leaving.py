"""How a job leaves: cancelled in the queue, drained and dismissed, or lost."""

import math
from collections.abc import Sequence

from daskslurm import text
from daskslurm.head.actions import ClusterStep, TellJob, TellSubmitter
from daskslurm.head.autoscale import groups
from daskslurm.head.autoscale.state import Group, Job, Pause
from daskslurm.head.state import ClusterState
from daskslurm.protocol import roles
from daskslurm.protocol.member import Dismiss
from daskslurm.protocol.submitter import Cancel
from daskslurm.rundir.records import JobState

MOST_FAILURES = 3
_EARLY_DEATH = 60.0  # A job that serves longer than this shows that its group's settings are right.
_RETRY_PAUSE = 2.0
_RETRY_DRAIN_AFTER = 30.0
_TIME_TO_STOP = 10.0  # after the hand-over


def end(step: ClusterStep, job: Job, reason: str, state: JobState = JobState.ENDED) -> None:
    """Record the job's end. Its link stays open until it has sent its usage figures."""
    autoscale = step.state.autoscale
    job.state, job.reason, job.ended_at = state, reason, step.now
    del autoscale.live[job]
    autoscale.unstored |= bool(job.run)
    if autoscale.by_id.get(job.id) is job:
        del autoscale.by_id[job.id]
        if not step.state.stopping:
            step.tell_scheduler(roles.DropJob(job.id))
    if not autoscale.by_id:
        autoscale.network = None


def dismiss(step: ClusterStep, job: Job, reason: str) -> None:
    end(step, job, reason)
    step.do(TellJob(job.run, Dismiss(reason)))


def cancel(step: ClusterStep, jobs: Sequence[Job], reason: str) -> None:
    """Cancel queued jobs. One whose id sbatch has not printed yet is cancelled when that comes."""
    for job in jobs:
        end(step, job, reason)
    if names := tuple(job.full_id for job in jobs if job.id):
        step.do(TellSubmitter(Cancel(names)))
        step.say(f"cancelled job {', '.join(text.few([job.id for job in jobs if job.id], 8))} in the queue: {reason}")


def release(step: ClusterStep, jobs: Sequence[Job], reason: str) -> None:
    cancel(step, [job for job in jobs if job.is_queued], reason)
    for job in jobs:
        if job.state is JobState.JOINING:
            dismiss(step, job, reason)
        elif job.state is JobState.RUNNING:
            _drain(step, job, reason)


def _drain(step: ClusterStep, job: Job, reason: str, forced: bool = False, seconds: float | None = None) -> None:
    job.state, job.reason = JobState.DRAINING, reason
    at_time_limit = forced and not job.must_leave
    job.drain = roles.Drain(job.id, step.state.autoscale.next_number(), forced, seconds, at_time_limit)
    step.tell_scheduler(job.drain)
    if forced:
        step.say(f"job {job.id} is handing its work over: {reason}")


def cancel_drain(step: ClusterStep, job: Job) -> None:
    job.state, job.reason, job.drain = JobState.RUNNING, "", None
    step.tell_scheduler(roles.Admit(job.id))


def drained(step: ClusterStep, report: roles.Drained) -> None:
    job = step.state.autoscale.by_id.get(report.job)
    if not job or (report.obstacle and not (job.drain and job.drain.number == report.number)):
        return
    if report.obstacle:
        job.state, job.reason, job.drain = JobState.RUNNING, f"stays: {report.obstacle}", None
        job.stays_until = step.now + _RETRY_DRAIN_AFTER
        groups.warn(step, f"job {job.id} stays, as {report.obstacle}; it leaves once you have released enough")
        return
    # The workers are gone, even if the drain was cancelled meanwhile.
    reason = job.reason or "it was no longer needed"
    step.state.autoscale.groups[job.group].early_deaths = 0
    dismiss(step, job, reason)
    if report.loss:
        groups.warn(step, f"job {job.id} has left, as {reason}, but {report.loss}")
    else:
        step.say(f"job {job.id} has left: {reason}")


def drain_time(state: ClusterState, job: Job) -> float:
    """Return when the job must begin to drain, which is never if it will outlast the cluster."""
    return math.inf if job.limit.ends_at >= state.ends_at else job.limit.warning_time(state.settings.grace)


def check_time_left(step: ClusterStep, job: Job, changed: bool = False) -> None:
    """Drain a job that has to go. If its end has `changed`, a drain under way gets the new one, or is cancelled."""
    if job.suspended_since is not None:
        return
    if not job.must_leave and step.now < drain_time(step.state, job):
        if job.is_forced_out:
            cancel_drain(step, job)
    elif job.state is JobState.JOINING and job.must_leave:
        dismiss(step, job, job.must_leave)
    elif job.state is JobState.RUNNING or (job.state is JobState.DRAINING and (changed or not job.is_forced_out)):
        left = max(0, min(job.limit.ends_at, job.leave_by) - step.now)
        seconds = None if left == math.inf else left - min(_TIME_TO_STOP, left / 4)
        _drain(step, job, job.must_leave or "it is near its time limit", forced=True, seconds=seconds)


def fail(step: ClusterStep, job: Job, cause: str, fix: str, counts: bool = True) -> None:
    group, served = step.state.autoscale.groups[job.group], job.admitted_at is not None
    end(step, job, cause, JobState.FAILED)
    who = f"job {job.id}" if job.id else f"a job of group {group.name}"
    what = "is lost, and its results will be computed again" if served else "has not joined"
    groups.warn(step, f"{who} {what}: {cause}" + (f"; {fix}" if fix else ""))
    if counts:
        count_failure(step, job, cause, fix)


def count_failure(step: ClusterStep, job: Job, cause: str, fix: str) -> None:
    """Delay the group's next submission, and pause it if its jobs keep failing to join or ending early."""
    group = step.state.autoscale.groups[job.group]
    if not job.number:
        return
    if job.admitted_at is None:
        group.failed_joins += 1
    else:
        group.early_deaths = group.early_deaths + 1 if step.now < job.admitted_at + _EARLY_DEATH else 0
    failures = max(group.failed_joins, group.early_deaths)
    group.submit_at = step.now + _RETRY_PAUSE * failures
    if failures >= MOST_FAILURES:
        last = job.id or "not submitted"
        pause(step, group, f"{failures} jobs in a row have failed, the last ({last}) as {cause}", fix)


def pause(step: ClusterStep, group: Group, cause: str, fix: str) -> None:
    if group.pause:
        return
    again = "scale or adapt it again"
    group.pause = Pause(f"group {group.name} is paused: {cause}", f"{fix}; then {again}" if fix else again)
    group.missing = 0
    groups.warn(step, str(group.pause))
    cancel(
        step,
        [job for job in step.state.autoscale.jobs_of(group) if job.is_queued and job.number],
        "its group is paused",
    )


def dismiss_all(step: ClusterStep, reason: str) -> None:
    jobs = list(step.state.autoscale.live)
    cancel(step, [job for job in jobs if job.is_queued], reason)
    for job in (job for job in jobs if job.is_live):
        dismiss(step, job, reason)
