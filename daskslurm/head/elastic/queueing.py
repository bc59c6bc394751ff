"""Submitting jobs and following them through the queue, with few calls to Slurm."""

from daskslurm import text
from daskslurm.head.actions import Step, TellSubmitter
from daskslurm.head.elastic import groups, leaving
from daskslurm.head.elastic.state import Group, Job
from daskslurm.protocol import submitter as messages
from daskslurm.rundir.records import JobState
from daskslurm.slurm import limits

MOST_QUEUED = 10  # in each group
_FIRST_LOOK, _LONGEST_LOOK = 2.0, 30.0
_FIRST_BACK_OFF, _LONGEST_BACK_OFF = 15.0, 600.0
_MOST_REFUSALS = 7  # which takes a quarter of an hour


def limit_of(group: Group, jobs: list[Job]) -> str:
    """The site's limit that holds the group back, if one does."""
    waits = (job.reason for job in jobs if job.is_unlinked and limits.waits_for_own_jobs(job.reason))
    return next(waits, group.limit)


def room(group: Group, jobs: list[Job]) -> int:
    """How many more jobs the group may put in the queue."""
    waiting = [job for job in jobs if job.is_unlinked]
    if group.pause or any(limits.waits_for_own_jobs(job.reason) for job in waiting):
        return 0
    return max(0, MOST_QUEUED - len(waiting))


def submit_next(step: Step) -> None:
    """One at a time, so that a refusal costs one call."""
    state, elastic = step.state, step.state.elastic
    due = [group for group in elastic.groups.values() if group.missing and step.now >= group.submit_at]
    if elastic.submitting or not due or state.verdict.reached:
        return
    group = min(due, key=lambda one: one.submit_at)
    group.missing, group.submit_at = group.missing - 1, step.now
    job = Job(
        group.name, JobState.SUBMITTING, group.new_job.nodes, step.now, elastic.next_number(), submitted_at=step.now
    )
    elastic.submitting = elastic.orders[job.order] = job
    elastic.live[job] = None
    ends_at = state.allocations[state.request.job].ends_at
    left = None if ends_at is None else ends_at - step.now
    step.do(TellSubmitter(messages.Submit(job.order, group.name, group.settings, job.nodes, group.like_first, left)))


def hear(step: Step, message: messages.FromSubmitter) -> None:
    match message:
        case messages.Submitted(number, name):
            _submitted(step, step.state.elastic.orders[number], name)
        case messages.Refused(number):
            _refused(step, step.state.elastic.orders[number], message)
        case messages.QueueViewed():
            _viewed(step, message)


def _submitted(step: Step, job: Job, name: str) -> None:
    elastic = step.state.elastic
    group = elastic.groups[job.group]
    elastic.submitting, job.name, group.refusals, group.limit = None, name, 0, ""
    if job.run:  # it was quicker than sbatch's answer
        step.do(TellSubmitter(messages.Forget(name)))
    elif not job.is_live:
        step.do(TellSubmitter(messages.Cancel((name,))))
    else:
        job.state, (job.id, _, job.cluster) = JobState.QUEUED, name.partition(";")
        step.say(f"submitted job {job.id} for group {job.group}: {text.count(job.nodes, 'node')}")
        elastic.view_pause = _FIRST_LOOK
        if elastic.view_at is not None:
            soon = step.now + _FIRST_LOOK
            elastic.view_at = soon if elastic.view_at <= step.now else min(elastic.view_at, soon)
    submit_next(step)


def _refused(step: Step, job: Job, refusal: messages.Refused) -> None:
    elastic = step.state.elastic
    group = elastic.groups[job.group]
    elastic.submitting = None
    if job.state is not JobState.SUBMITTING:
        return
    if not refusal.passes:
        leaving.fail(step, job, refusal.cause, refusal.fix)
        return
    leaving.end(step, job, refusal.cause)
    group.submit_at = step.now + min(_FIRST_BACK_OFF * 2 ** min(group.refusals, 10), _LONGEST_BACK_OFF)
    group.refusals, group.limit = group.refusals + 1, refusal.cause
    groups.warn(step, f"group {group.name} cannot grow for now, and will try again: {refusal.cause}")
    if group.refusals >= _MOST_REFUSALS and not elastic.jobs_of(group):
        leaving.pause(step, group, refusal.cause, refusal.fix)


def look_when_due(step: Step) -> None:
    elastic = step.state.elastic
    if elastic.view_at is None or step.now < elastic.view_at:
        return
    if names := tuple(job.name for job in elastic.live if job.state is JobState.QUEUED):
        elastic.view_at = None
        step.do(TellSubmitter(messages.ViewQueue(names)))


def _viewed(step: Step, view: messages.QueueViewed) -> None:
    elastic, timeout = step.state.elastic, step.state.settings.start_timeout
    elastic.view_pause = min(2 * elastic.view_pause, _LONGEST_LOOK)
    elastic.view_at = step.now + elastic.view_pause
    for job in list(elastic.live):
        if job.state is not JobState.QUEUED:
            continue
        if job.name in view.gone:
            step.do(TellSubmitter(messages.Forget(job.name)))
            leaving.fail(step, job, view.gone[job.name], "")
        elif seen := view.jobs.get(job.name):
            job.reason = "" if seen.reason == "None" else seen.reason
            job.started_at = None if seen.pending else job.started_at or step.now
            if limits.never_starts(seen.reason):
                _give_up(step, job, f"Slurm will never start it ({seen.reason})", "correct the group's settings")
            elif job.started_at is not None and step.now > job.started_at + timeout:
                cause = f"it runs, but has not called within {text.duration(timeout)}"
                _give_up(step, job, cause, "see its job log; if it only starts slowly, raise --start-timeout")


def _give_up(step: Step, job: Job, cause: str, fix: str) -> None:
    step.do(TellSubmitter(messages.Cancel((job.name,))))
    leaving.fail(step, job, cause, fix)
