"""The cluster's jobs and groups, as `status` and the run directory show them."""

from daskslurm.head.actions import ClusterStep, Store
from daskslurm.head.autoscale import groups, queueing
from daskslurm.head.autoscale.state import Group, Job
from daskslurm.head.state import ClusterState
from daskslurm.protocol.hellos import GroupRow
from daskslurm.rundir.records import JobRow, Jobs, JobState

_STORE_EVERY, _ROWS_A_SECOND = 0.5, 100


def _row(job: Job, now: float) -> JobRow:
    return JobRow(
        job=job.id,
        group=job.group,
        state=job.state,
        nodes=job.nodes,
        hosts=job.hosts,
        workers=job.capacity.workers if job.capacity else 0,
        reason="suspended by Slurm" if job.is_live and job.suspended_since is not None else job.reason,
        seconds_left=job.limit.seconds_left(now) if job.is_live else None,
        cluster=job.cluster,
        run=job.run,
    )


def live_jobs(state: ClusterState, now: float) -> tuple[JobRow, ...]:
    others = tuple(_row(job, now) for job in state.autoscale.live)
    if not state.limit or not state.autoscale.groups:
        return others
    hosts = tuple(node.name for node in state.members())
    workers, left = groups.first_job(state).workers, state.limit.seconds_left(now)
    first = JobRow(state.request.job, state.request.group, JobState.RUNNING, len(hosts), hosts, workers, "", left)
    return (first, *others)


def _group_row(state: ClusterState, group: Group) -> GroupRow:
    first = groups.first_jobs_share(state, group)
    jobs = state.autoscale.jobs_of(group)
    running = groups.running(state, group)
    wanted = first.nodes + sum(job.nodes for job in jobs if job.state is not JobState.DRAINING)
    limit = queueing.site_limit(group, jobs)
    stays = next((f"job {job.id} {job.reason}" for job in jobs if job.state is JobState.RUNNING and job.reason), "")
    note = stays
    if group.pause:
        note = str(group.pause)
    elif limit:
        note = f"held back by {limit}"
    if not note and state.ending_notice:
        note = "the first job is near its end, so no job is submitted"
    wanted += group.missing * group.new_job.nodes
    return GroupRow(
        group.name, group.size, running.nodes, running.workers, wanted, note, bool(group.pause), bool(limit)
    )


def group_rows(state: ClusterState) -> tuple[GroupRow, ...]:
    return tuple(_group_row(state, group) for group in state.autoscale.groups.values())


def store(step: ClusterStep, at_once: bool = False) -> None:
    autoscale = step.state.autoscale
    if autoscale.unstored and (at_once or step.now >= autoscale.store_at):
        autoscale.unstored = False
        autoscale.store_at = step.now + max(_STORE_EVERY, len(autoscale.history) / _ROWS_A_SECOND)
        step.do(Store(Jobs(tuple(_row(job, step.now) for job in autoscale.history))))
