"""Which group the waiting tasks fall to, and carrying out each group's decision."""

import math
from collections import Counter

from daskslurm import text
from daskslurm.head.actions import ClusterStep
from daskslurm.head.autoscale import groups, leaving, queueing
from daskslurm.head.autoscale.decision import Work, decide
from daskslurm.head.autoscale.state import Group, Job
from daskslurm.head.state import ClusterState
from daskslurm.protocol import roles
from daskslurm.protocol.roles import JobLoad, Need
from daskslurm.rundir.records import JobState, Size

_WARN_AFTER = 5.0  # A script may submit its tasks first, and then scale.
_FAIL_EVERY = 1.0


def resize_all(step: ClusterStep) -> None:
    state, autoscale = step.state, step.state.autoscale
    if autoscale.closed:
        return
    for job in list(autoscale.live):
        leaving.check_time_left(step, job)
    threads: Counter[str] = Counter()
    for need in autoscale.demand.needs:
        if chosen := _group_for(state, need):
            others = [
                group for group in _groups_with_resources(state, need) if group is not chosen and not group.adapts
            ]
            threads[chosen.name] += max(0, need.threads - sum(groups.running(state, one).threads for one in others))
    for group in autoscale.groups.values():
        if group.size:
            _resize(step, group, group.size, threads[group.name])
    queueing.submit_next(step)
    _check_stuck(step)
    # A cluster is not idle while it waits for its first workers, nor on the user's host while it costs nothing.
    has_workers = state.settings.has_workers or any(job.capacity for job in autoscale.live)
    keeps_open = not has_workers and (state.settings.outside_slurm or bool(autoscale.live))
    if keeps_open != autoscale.keeps_open:
        autoscale.keeps_open = keeps_open
        step.tell_scheduler(roles.KeepOpen(keeps_open))
    expects_workers = any(may_have_jobs(state, group) for group in autoscale.groups.values())
    if expects_workers != autoscale.expects_workers:
        autoscale.expects_workers = expects_workers
        step.tell_scheduler(roles.ExpectWorkers(expects_workers))


def _groups_with_resources(state: ClusterState, need: Need) -> list[Group]:
    wanted = set(need.resources) - set(state.autoscale.demand.resources)
    return [group for group in state.autoscale.groups.values() if wanted <= set(group.resources)]


def may_have_jobs(state: ClusterState, group: Group) -> bool:
    """Return whether the group has a job, or may get one."""
    return bool(state.autoscale.jobs_of(group) or (group.size and group.size.maximum != 0 and not group.pause))


def _may_have_workers(state: ClusterState, group: Group) -> bool:
    return groups.first_jobs_share(state, group).workers > 0 or may_have_jobs(state, group)


def _group_for(state: ClusterState, need: Need) -> Group | None:
    """Choose the group for these tasks. One that can grow comes first, but GPUs are not asked for to do CPU work."""

    def rank(group: Group) -> tuple[bool, bool, bool]:
        is_first = group.name == state.request.group
        return group.adapts and not group.pause and (is_first or not group.has_gpus), is_first, not group.has_gpus

    able = [group for group in _groups_with_resources(state, need) if _may_have_workers(state, group)]
    return max(able, key=rank, default=None)


def _load(state: ClusterState, job_id: str) -> JobLoad:
    return state.autoscale.demand.jobs.get(job_id) or JobLoad()


def _data_to_hold(state: ClusterState, group: Group) -> float:
    """Return the bytes that the group needs room for. The first job takes what it can, since it stays anyway."""
    loads = [_load(state, job.id) for job in state.autoscale.jobs_of(group) if job.capacity and job.counted]
    first = _load(state, "").held
    if group.name == state.request.group:
        return first + sum(load.held for load in loads)
    spare = max(0, groups.first_job(state).memory - first)
    on_gpus = sum(load.held for load in loads if load.on_gpus)
    return on_gpus + max(0, sum(load.held for load in loads) - on_gpus - spare)


def _is_expiring(step: ClusterStep, group: Group, job: Job) -> bool:
    """Return whether to submit the job's replacement now. Every job first serves half of its time."""
    drains_at = leaving.drain_time(step.state, job)
    if drains_at == math.inf or job.admitted_at is None or job.suspended_since is not None:
        return False
    time_to_queue = max(1.5 * group.queue_wait, job.limit.length / 10)
    return step.now >= drains_at - min(time_to_queue, (drains_at - job.admitted_at) / 2)


def _resize(step: ClusterStep, group: Group, size: Size, threads: int) -> None:
    state = step.state
    own = state.autoscale.jobs_of(group)
    staying = [job for job in own if not job.is_forced_out]
    jobs = [job for job in staying if job.counted]
    joined_by_hand = sum(job.capacity.threads for job in staying if job.capacity and not job.counted)
    threads = max(0, threads - joined_by_hand)
    # Another group's tasks do not keep a job.
    busy = {job for job in jobs if threads and job.capacity and _load(state, job.id).busy}
    for job in busy:
        job.needed_at = step.now
    expiring = {job for job in jobs if _is_expiring(step, group, job)}
    work, first = Work(threads, _data_to_hold(state, group), busy), groups.first_jobs_share(state, group)
    if state.settings.is_jobqueue and size.idle_after is None:
        # As under dask-jobqueue, a forgotten cluster stops costing at the time limit, and scale(0) ends every job.
        has_run_out = any(job.submitted_at >= group.requested_at for job in expiring)
        group.lapsed = (group.lapsed or has_run_out) and not (work.threads or work.data)
        for job in (job for job in jobs if size.maximum == 0 and job.capacity):
            job.must_leave, job.leave_by = "the cluster was scaled to 0", step.now  # The next tick forces it out.
    most_new = 0 if state.ending_notice or group.lapsed else queueing.room_in_queue(group, own)
    decision = decide(size, work, first, jobs, group.new_job, step.now, most_new, expiring)

    group.missing = decision.missing
    if not decision.missing:
        group.site_limit = ""
    for job in decision.needed:
        job.needed_at = step.now
        if job.state is JobState.DRAINING:
            leaving.cancel_drain(step, job)
        elif job.state is JobState.RUNNING and step.now >= job.stays_until:
            job.reason = ""
    leaving.release(step, [job for job in decision.release if job in expiring], "it is near the end of its time")
    idle = "" if size.idle_after is None else f" (jobs are kept idle for {text.duration(size.idle_after)})"
    leaving.release(step, [job for job in decision.release if job not in expiring], f"it is no longer needed{idle}")


def _check_stuck(step: ClusterStep) -> None:
    state, autoscale = step.state, step.state.autoscale
    stuck = [need for need in autoscale.demand.needs if need.stuck and (need.too_large or not _group_for(state, need))]
    autoscale.stuck_since = {need.resources: autoscale.stuck_since.get(need.resources, step.now) for need in stuck}
    for need in stuck:
        waited = step.now - autoscale.stuck_since[need.resources]
        cause, fix, hopeless = _why_stuck(state, need)
        if hopeless and waited >= _FAIL_EVERY:
            autoscale.stuck_since[need.resources] = step.now
            step.tell_scheduler(roles.FailWaiting(need.resources, cause, fix))
        elif waited >= _WARN_AFTER:
            groups.warn(step, f"{cause}; {fix}")


def _why_stuck(state: ClusterState, need: Need) -> tuple[str, str, bool]:
    """Return the cause, the fix, and whether the tasks are to fail."""
    able, names = _groups_with_resources(state, need), ", ".join(need.resources)
    if need.too_large:  # If they waited, a job would be kept for them for ever.
        fix = "ask for less: a worker has one of its group's resource for each thread"
        return f"a task asks for {need.too_large}, which no worker has", fix, any(group.adapts for group in able)
    if pause := next((group.pause for group in able if group.pause), None):
        return f"no worker will come, as {pause.cause}", pause.fix, True
    if not able:
        known = ", ".join(sorted({name for group in state.autoscale.groups.values() for name in group.resources}))
        return (
            f"tasks wait for the resource {names}, and the groups have only {known}",
            "scale a group that has it",
            False,
        )
    which = f" with the resource {names}" if names else ""
    return f"tasks wait for a worker{which}, and none is asked for", "call scale or adapt", False
