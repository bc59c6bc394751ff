"""Submitting jobs and following them through the queue, with few calls to Slurm."""

from daskslurm import text
from daskslurm.head.actions import ClusterStep, TellSubmitter
from daskslurm.head.autoscale import groups, leaving, suspension
from daskslurm.head.autoscale.state import Group, Job
from daskslurm.protocol import submitter as messages
from daskslurm.rundir.records import JobState
from daskslurm.slurm import limits
from daskslurm.slurm.job import SUSPENDED, SlurmJob
from daskslurm.slurm.limits import RefusalKind

MOST_QUEUED = 10  # in each group
_FIRST_POLL, _LONGEST_POLL = 2.0, 30.0
_FIRST_BACK_OFF, _LONGEST_BACK_OFF = 15.0, 600.0
_LONGEST_OUTAGE_BACK_OFF = 60.0
_LASTING_REASON = 10.0  # Slurm shows some reasons only until its next scheduling pass.
_LONG_WAIT = 120.0  # for a job that only waits for its turn
_MOST_REFUSALS = 7  # That many take a quarter of an hour.


def site_limit(group: Group, jobs: list[Job]) -> str:
    """Return the site's limit that holds the group back, if one does."""
    waits = (job.reason for job in jobs if job.is_queued and limits.waits_for_own_jobs(job.reason))
    return next(waits, group.site_limit)


def room_in_queue(group: Group, jobs: list[Job]) -> int:
    """Return how many more jobs the group may put in the queue."""
    waiting = [job for job in jobs if job.is_queued]
    if group.pause or any(limits.waits_for_own_jobs(job.reason) for job in waiting):
        return 0
    return max(0, MOST_QUEUED - len(waiting))


def submit_next(step: ClusterStep) -> None:
    """Submit one job at a time, so that a refusal costs one call."""
    state, autoscale = step.state, step.state.autoscale
    due = [group for group in autoscale.groups.values() if group.missing and step.now >= group.submit_at]
    if autoscale.submitting or not due or state.shutdown.decided:
        return
    group = min(due, key=lambda one: one.submit_at)
    assert group.request
    group.missing -= 1
    group.submit_at = step.now
    number = autoscale.next_number()
    job = Job(group.name, JobState.SUBMITTING, group.new_job.nodes, step.now, number, submitted_at=step.now)
    autoscale.by_number[number] = job
    autoscale.live[job] = None
    autoscale.submitting = True
    left = state.limit.seconds_left(step.now) if state.limit else None
    step.do(TellSubmitter(messages.Submit(number, group.request, job.nodes, left)))


def on_message(step: ClusterStep, message: messages.FromSubmitter) -> None:
    match message:
        case messages.Submitted(number, name):
            _submitted(step, step.state.autoscale.by_number[number], name)
        case messages.Refused(number):
            _refused(step, step.state.autoscale.by_number[number], message)
        case messages.QueueViewed():
            _viewed(step, message)


def _submitted(step: ClusterStep, job: Job, name: str) -> None:
    autoscale = step.state.autoscale
    group = autoscale.groups[job.group]
    autoscale.submitting = False
    group.refusals, group.site_limit = 0, ""
    if job.run:  # The job has connected before sbatch's answer came.
        step.do(TellSubmitter(messages.Forget(name)))
    elif not job.is_live:
        step.do(TellSubmitter(messages.Cancel((name,))))
    else:
        job.state = JobState.QUEUED
        job.id, _, job.cluster = name.partition(";")
        step.say(f"submitted job {job.id} for group {job.group}: {text.count(job.nodes, 'node')}")
        autoscale.poll_interval = _FIRST_POLL
        if autoscale.poll_at is not None:
            soon = step.now + _FIRST_POLL
            autoscale.poll_at = soon if autoscale.poll_at <= step.now else min(autoscale.poll_at, soon)
    submit_next(step)


def _refused(step: ClusterStep, job: Job, refusal: messages.Refused) -> None:
    autoscale = step.state.autoscale
    group = autoscale.groups[job.group]
    autoscale.submitting = False
    if job.state is not JobState.SUBMITTING:
        return
    if refusal.kind_of_refusal is RefusalKind.PERMANENT:
        leaving.fail(step, job, refusal.cause, refusal.fix)
        return
    leaving.end(step, job, refusal.cause)
    is_limit = refusal.kind_of_refusal is RefusalKind.LIMIT
    longest = _LONGEST_BACK_OFF if is_limit else _LONGEST_OUTAGE_BACK_OFF
    group.submit_at = step.now + min(_FIRST_BACK_OFF * 2 ** min(group.refusals, 10), longest)
    group.refusals, group.site_limit = group.refusals + 1, refusal.cause
    groups.warn(step, f"group {group.name} cannot grow for now, and will try again: {refusal.cause}")
    # sbatch gives the same answer to an account that has used up its time, which no waiting cures.
    if is_limit and group.refusals >= _MOST_REFUSALS and not autoscale.jobs_of(group):
        leaving.pause(step, group, refusal.cause, refusal.fix)


def poll_when_due(step: ClusterStep) -> None:
    autoscale = step.state.autoscale
    if autoscale.poll_at is None:
        return
    silent = suspension.silent_jobs(step)
    is_urgent = silent and step.now >= autoscale.polled_at + step.state.settings.node_timeout / 4
    jobs = [*silent, *(job for job in autoscale.live if job.state is JobState.QUEUED)]
    if jobs and (is_urgent or step.now >= autoscale.poll_at):
        autoscale.poll_at, autoscale.polled_at = None, step.now
        step.do(TellSubmitter(messages.ViewQueue(tuple(job.full_id for job in jobs))))


def _viewed(step: ClusterStep, view: messages.QueueViewed) -> None:
    autoscale = step.state.autoscale
    autoscale.poll_interval = min(max(2 * autoscale.poll_interval, _FIRST_POLL), _LONGEST_POLL)
    autoscale.poll_at = step.now + autoscale.poll_interval
    for job in suspension.silent_jobs(step):
        if (seen := view.jobs.get(job.full_id)) and seen.state in SUSPENDED:
            suspension.suspended(step, job)
    for job in list(autoscale.live):
        if job.state is not JobState.QUEUED:
            continue
        if job.full_id in view.gone:
            step.do(TellSubmitter(messages.Forget(job.full_id)))
            leaving.fail(step, job, view.gone[job.full_id], "")
        elif seen := view.jobs.get(job.full_id):
            _check_queued(step, job, seen)
    for group in autoscale.groups.values():
        _tell_reasons(step, group)


def _check_queued(step: ClusterStep, job: Job, seen: SlurmJob) -> None:
    timeout = step.state.settings.start_timeout
    reason = "" if seen.reason == "None" else seen.reason
    if reason != job.reason and not (limits.is_ordinary_wait(reason) and limits.is_ordinary_wait(job.reason)):
        job.reason_since = step.now
    job.reason = reason
    job.started_at = (job.started_at or step.now) if seen.state == "RUNNING" else None
    if not job.number:  # The user has submitted it, and may yet change it.
        return
    if limits.never_starts(seen) and step.now >= job.reason_since + _LASTING_REASON:
        _give_up(step, job, f"Slurm will never start it ({reason})", "correct the group's settings")
    elif job.started_at is not None and step.now > job.started_at + timeout:
        cause = f"it runs, but has not connected within {text.duration(timeout)}"
        _give_up(step, job, cause, "see its job log; if it only starts slowly, raise --start-timeout")


def _tell_reasons(step: ClusterStep, group: Group) -> None:
    """Tell the user why the group's jobs wait, when a reason has lasted and is not the one that they last heard."""
    waiting: dict[str, Job] = {}
    for job in step.state.autoscale.jobs_of(group):
        is_ordinary = limits.is_ordinary_wait(job.reason)
        lasting = _LONG_WAIT if is_ordinary else _LASTING_REASON
        if job.state is JobState.QUEUED and job.reason and step.now >= job.reason_since + lasting:
            waiting.setdefault("" if is_ordinary else job.reason, job)
    for job in (job for reason, job in waiting.items() if reason not in group.queue_reasons):
        groups.warn(step, f"job {job.id} of group {group.name} waits in the queue: {job.reason}", again=True)
    group.queue_reasons = frozenset(waiting) or group.queue_reasons


def _give_up(step: ClusterStep, job: Job, cause: str, fix: str) -> None:
    step.do(TellSubmitter(messages.Cancel((job.full_id,))))
    leaving.fail(step, job, cause, fix)
