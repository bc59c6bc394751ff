"""How a job leaves: cancelled in the queue, drained and dismissed, or lost."""

import math
from collections.abc import Sequence

from daskslurm import text
from daskslurm.head.actions import Step, TellJob, TellSubmitter
from daskslurm.head.elastic import groups
from daskslurm.head.elastic.state import Group, Job
from daskslurm.head.state import ClusterState
from daskslurm.head.time_limit import warning_time
from daskslurm.protocol import roles
from daskslurm.protocol.member import Dismiss
from daskslurm.protocol.submitter import Cancel
from daskslurm.rundir.records import JobState

MOST_FAILURES = 3
_SOUND_AFTER = 60.0  # a job that has served this long says that its group's settings are right
_RETRY_PAUSE = 2.0
_STAY = 30.0
_MARGIN = 10.0  # to stop in, after the hand-over
_TIME_LIMIT = "it is near its time limit"


def end(step: Step, job: Job, reason: str, state: JobState = JobState.ENDED) -> None:
    """Its link may stay a little longer, for its last words."""
    elastic = step.state.elastic
    job.state, job.reason, job.ended_at = state, reason, step.now
    del elastic.live[job]
    elastic.unstored |= bool(job.run)
    if elastic.by_id.get(job.id) is job:
        del elastic.by_id[job.id]
        if not step.state.stopping:
            step.tell_scheduler(roles.DropJob(job.id))
    if not elastic.by_id:
        elastic.network = None


def dismiss(step: Step, job: Job, reason: str) -> None:
    end(step, job, reason)
    step.do(TellJob(job.run, Dismiss(reason)))


def cancel(step: Step, jobs: Sequence[Job], reason: str) -> None:
    """Those that have not linked. One that sbatch has yet to name is cancelled when it does."""
    for job in jobs:
        end(step, job, reason)
    if names := tuple(job.name for job in jobs if job.name):
        step.do(TellSubmitter(Cancel(names)))
        step.say(f"cancelled job {', '.join(text.few([job.id for job in jobs if job.name], 8))} in the queue: {reason}")


def release(step: Step, jobs: Sequence[Job], reason: str) -> None:
    cancel(step, [job for job in jobs if job.is_unlinked], reason)
    for job in jobs:
        if job.state is JobState.JOINING:
            dismiss(step, job, reason)
        elif job.state is JobState.RUNNING:
            _drain(step, job, reason)


def _drain(step: Step, job: Job, reason: str, forced: bool = False, seconds: float | None = None) -> None:
    job.state, job.reason, job.forced, job.drain = JobState.DRAINING, reason, forced, step.state.elastic.next_number()
    step.tell_scheduler(roles.Drain(job.id, job.drain, forced, seconds, at_time_limit=reason == _TIME_LIMIT))
    if forced:
        step.say(f"job {job.id} is handing its work over: {reason}")


def call_off(step: Step, job: Job) -> None:
    job.state, job.reason, job.forced, job.drain = JobState.RUNNING, "", False, 0
    step.tell_scheduler(roles.Admit(job.id))


def drained(step: Step, report: roles.Drained) -> None:
    job = step.state.elastic.by_id.get(report.job)
    if not job or (report.obstacle and report.number != job.drain):
        return
    if report.obstacle:
        job.state, job.reason, job.stays_until = JobState.RUNNING, f"stays: {report.obstacle}", step.now + _STAY
        groups.warn(step, f"job {job.id} stays, as {report.obstacle}; it leaves once you have released enough")
        return
    # Even if the drain was called off meanwhile: the workers are gone.
    reason = job.reason or "it was no longer needed"
    step.state.elastic.groups[job.group].early_deaths = 0
    dismiss(step, job, reason)
    if report.loss:
        groups.warn(step, f"job {job.id} has left, as {reason}, but {report.loss}")
    else:
        step.say(f"job {job.id} has left: {reason}")


def drain_time(state: ClusterState, job: Job) -> float:
    """Never, for a job that will outlast the cluster."""
    own = state.allocations[state.request.job].ends_at
    if job.ends_at is None or (own is not None and job.ends_at >= own):
        return math.inf
    return warning_time(job, state.settings.grace)


def check_clock(step: Step, job: Job, changed: bool = False) -> None:
    """With `changed`, a drain under way gets its new deadline, or is called off."""
    reason = job.must_leave or (_TIME_LIMIT if step.now >= drain_time(step.state, job) else "")
    if not reason:
        if job.forced:
            call_off(step, job)
    elif job.state is JobState.JOINING and job.must_leave:
        dismiss(step, job, reason)
    elif job.state is JobState.RUNNING or (job.state is JobState.DRAINING and (changed or not job.forced)):
        last = min((at for at in (job.ends_at, job.leave_by) if at is not None), default=None)
        left = None if last is None else max(0, last - step.now)
        _drain(step, job, reason, forced=True, seconds=left and left - min(_MARGIN, left / 4))


def fail(step: Step, job: Job, cause: str, fix: str, counts: bool = True) -> None:
    group, served = step.state.elastic.groups[job.group], job.admitted_at is not None
    end(step, job, cause, JobState.FAILED)
    who = f"job {job.id}" if job.id else f"a job of group {group.name}"
    what = "is lost, and its results will be computed again" if served else "has not joined"
    groups.warn(step, f"{who} {what}: {cause}" + (f"; {fix}" if fix else ""))
    if not (job.order and counts):
        return
    if job.admitted_at is None:
        group.failed_joins += 1
    else:
        group.early_deaths = group.early_deaths + 1 if step.now < job.admitted_at + _SOUND_AFTER else 0
    failures = max(group.failed_joins, group.early_deaths)
    group.submit_at = step.now + _RETRY_PAUSE * failures
    if failures >= MOST_FAILURES:
        pause(
            step, group, f"{failures} jobs in a row have failed, the last ({job.id or 'not submitted'}) as {cause}", fix
        )


def pause(step: Step, group: Group, cause: str, fix: str) -> None:
    if group.pause:
        return
    again = "scale or adapt it again"
    group.pause, group.missing = (f"group {group.name} is paused: {cause}", f"{fix}; then {again}" if fix else again), 0
    groups.warn(step, "; ".join(group.pause))
    cancel(step, [job for job in step.state.elastic.jobs_of(group) if job.is_unlinked], "its group is paused")


def dismiss_all(step: Step, reason: str) -> None:
    jobs = list(step.state.elastic.live)
    cancel(step, [job for job in jobs if job.is_unlinked], reason)
    for job in (job for job in jobs if job.is_live):
        dismiss(step, job, reason)
