"""At each tick: which group the waiting work falls to, and which jobs each group is to gain and lose."""

import math
from collections import Counter
from dataclasses import replace

from daskslurm import text
from daskslurm.head.actions import Step
from daskslurm.head.elastic import groups, leaving, queueing
from daskslurm.head.elastic.state import Group, Job
from daskslurm.head.state import ClusterState
from daskslurm.plan import scaling
from daskslurm.plan.scaling import Candidate, JobLoad, Need, Work
from daskslurm.protocol import roles
from daskslurm.rundir.records import JobState

_WARN_AFTER = 5.0  # a script may submit its tasks first, and then scale
_FAIL_EVERY = 1.0


def steer(step: Step) -> None:
    state, elastic = step.state, step.state.elastic
    if elastic.closed:
        return
    for job in list(elastic.live):
        leaving.check_clock(step, job)
    threads: Counter[str] = Counter()
    for need in elastic.demand.needs:
        if home := _home(state, need):
            others = [group for group in _able(state, need) if group is not home and not group.adapts]
            threads[home.name] += max(0, need.threads - sum(groups.running(state, one).threads for one in others))
    for group in elastic.groups.values():
        _resize(step, group, Work(threads[group.name], _data(state, group)))
    queueing.submit_next(step)
    _check_stuck(step)
    # A cluster is not idle while it waits for its first workers, nor on the user's host while it costs nothing.
    has_workers = state.settings.has_workers or any(job.capacity for job in elastic.live)
    if (keeps_open := not has_workers and (state.settings.outside_slurm or bool(elastic.live))) != elastic.keeps_open:
        elastic.keeps_open = keeps_open
        step.tell_scheduler(roles.KeepOpen(keeps_open))


def _able(state: ClusterState, need: Need) -> list[Group]:
    return [group for group in state.elastic.groups.values() if set(need.resources) <= set(group.resources)]


def has_prospects(state: ClusterState, group: Group) -> bool:
    """Whether it has a job, or may get one."""
    return bool(state.elastic.jobs_of(group) or (group.size and group.size.maximum != 0 and not group.pause))


def _has_workers_in_sight(state: ClusterState, group: Group) -> bool:
    return groups.first_jobs_share(state, group).workers > 0 or has_prospects(state, group)


def _home(state: ClusterState, need: Need) -> Group | None:
    """One that can grow comes first. But a further group's GPUs are not asked for to do what others can."""

    def rank(group: Group) -> tuple[bool, bool, bool]:
        is_first = group.name == state.request.group
        return group.adapts and not group.pause and (is_first or not group.has_gpus), is_first, not group.has_gpus

    able = [group for group in _able(state, need) if _has_workers_in_sight(state, group)]
    return max(able, key=rank, default=None)


def _load(state: ClusterState, job_id: str) -> JobLoad:
    return state.elastic.demand.jobs.get(job_id) or JobLoad()


def _data(state: ClusterState, group: Group) -> float:
    """What the group must have room for. The first job takes what it can, since it stays anyway."""
    loads = [_load(state, job.id) for job in state.elastic.jobs_of(group) if job.capacity and job.counted]
    first = _load(state, "").held
    if group.name == state.request.group:
        return first + sum(load.held for load in loads)
    spare = max(0, groups.first_job(state).memory - first)
    on_gpus = sum(load.held for load in loads if load.on_gpus)
    return on_gpus + max(0, sum(load.held for load in loads) - on_gpus - spare)


def _is_expiring(step: Step, group: Group, job: Job) -> bool:
    """Its replacement needs time to queue. But every job serves half of its time first, or none would."""
    drains_at = leaving.drain_time(step.state, job)
    if drains_at == math.inf or job.admitted_at is None:
        return False
    return step.now >= drains_at - min(max(1.5 * group.wait, job.length / 10), (drains_at - job.admitted_at) / 2)


def _resize(step: Step, group: Group, work: Work) -> None:
    state, size = step.state, group.size
    if not size:
        return
    own = state.elastic.jobs_of(group)
    jobs = {str(index): job for index, job in enumerate(own) if job.counted and not job.forced}
    by_hand = sum(job.capacity.threads for job in own if job.capacity and not job.counted and not job.forced)
    work = replace(work, threads=max(0, work.threads - by_hand))
    candidates = []
    for key, job in jobs.items():
        load = _load(state, job.id) if job.capacity else JobLoad()
        load = replace(load, busy=load.busy and bool(work.threads))  # another group's tasks do not keep it
        job.needed_at = step.now if load.busy else job.needed_at
        capacity = job.capacity or replace(group.new_job, nodes=job.nodes)
        expiring, stays = _is_expiring(step, group, job), step.now < job.stays_until
        candidates.append(Candidate(key, job.state, capacity, job.needed_at, load, expiring, stays))
    first = groups.first_jobs_share(state, group)
    most_new = 0 if state.allocations[state.request.job].warned else queueing.room(group, own)
    decision = scaling.decide(size, work, first, candidates, group.new_job, step.now, most_new)
    group.missing = decision.missing
    if not decision.missing:
        group.limit = ""
    for job in (jobs[key] for key in decision.needed):
        job.needed_at = step.now
        if job.state is JobState.DRAINING:
            leaving.call_off(step, job)
        elif job.state is JobState.RUNNING and step.now >= job.stays_until:
            job.reason = ""
    expiring_keys = {one.key for one in candidates if one.expiring}
    leaving.release(
        step, [jobs[key] for key in decision.release if key in expiring_keys], "it is near the end of its time"
    )
    idle = "" if size.idle_after is None else f" (jobs are kept idle for {text.duration(size.idle_after)})"
    spare = [jobs[key] for key in decision.release if key not in expiring_keys]
    leaving.release(step, spare, f"it is no longer needed{idle}")


def _check_stuck(step: Step) -> None:
    state, elastic = step.state, step.state.elastic
    stuck = [need for need in elastic.demand.needs if need.stuck and (need.too_large or not _home(state, need))]
    elastic.stuck_since = {need.resources: elastic.stuck_since.get(need.resources, step.now) for need in stuck}
    for need in stuck:
        waited = step.now - elastic.stuck_since[need.resources]
        cause, fix, hopeless = _why_stuck(state, need)
        if hopeless and waited >= _FAIL_EVERY:
            elastic.stuck_since[need.resources] = step.now
            step.tell_scheduler(roles.FailWaiting(need.resources, cause, fix))
        elif waited >= _WARN_AFTER:
            groups.warn(step, f"{cause}; {fix}")


def _why_stuck(state: ClusterState, need: Need) -> tuple[str, str, bool]:
    """The cause, the fix, and whether the tasks are to fail."""
    able, names = _able(state, need), ", ".join(need.resources)
    if need.too_large:  # if they waited, a job would be kept for them for ever
        fix = "ask for less: a worker has one of its group's resource for each thread"
        return f"a task asks for {need.too_large}, which no worker has", fix, any(group.adapts for group in able)
    if pause := next((group.pause for group in able if group.pause), None):
        return f"no worker will come, as {pause[0]}", pause[1], True
    if not able:
        known = ", ".join(sorted({name for group in state.elastic.groups.values() for name in group.resources}))
        return (
            f"tasks wait for the resource {names}, and the groups have only {known}",
            "scale a group that has it",
            False,
        )
    which = f" with the resource {names}" if names else ""
    return f"tasks wait for a worker{which}, and none is asked for", "call scale or adapt", False
