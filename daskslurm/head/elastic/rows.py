"""The cluster's jobs and groups, as `status` and the run directory show them."""

from daskslurm.head.actions import Step, Store
from daskslurm.head.elastic import groups, queueing
from daskslurm.head.elastic.state import Group, Job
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
        reason=job.reason,
        seconds_left=None if job.ends_at is None or not job.is_live else max(0, job.ends_at - now),
        cluster=job.cluster,
        run=job.run,
    )


def live_jobs(state: ClusterState, now: float) -> tuple[JobRow, ...]:
    others = tuple(_row(job, now) for job in state.elastic.live)
    if state.settings.outside_slurm or not state.elastic.groups:
        return others
    hosts, ends_at = tuple(node.name for node in state.members()), state.allocations[state.request.job].ends_at
    workers, left = groups.first_job(state).workers, None if ends_at is None else max(0, ends_at - now)
    first = JobRow(state.request.job, state.request.group, JobState.RUNNING, len(hosts), hosts, workers, "", left)
    return (first, *others)


def _group_row(state: ClusterState, group: Group) -> GroupRow:
    first = groups.first_jobs_share(state, group)
    jobs = state.elastic.jobs_of(group)
    running = groups.running(state, group)
    wanted = first.nodes + sum(job.nodes for job in jobs if job.state is not JobState.DRAINING)
    limit = queueing.limit_of(group, jobs)
    stays = next((f"job {job.id} {job.reason}" for job in jobs if job.state is JobState.RUNNING and job.reason), "")
    note = "; ".join(group.pause) if group.pause else f"held back by {limit}" if limit else stays
    if not note and state.allocations[state.request.job].warned:
        note = "the first job is near its end, so no job is submitted"
    wanted += group.missing * group.new_job.nodes
    return GroupRow(
        group.name, group.size, running.nodes, running.workers, wanted, note, bool(group.pause), bool(limit)
    )


def group_rows(state: ClusterState) -> tuple[GroupRow, ...]:
    return tuple(_group_row(state, group) for group in state.elastic.groups.values())


def store(step: Step, at_once: bool = False) -> None:
    elastic = step.state.elastic
    if elastic.unstored and (at_once or step.now >= elastic.store_at):
        elastic.unstored = False
        elastic.store_at = step.now + max(_STORE_EVERY, len(elastic.history) / _ROWS_A_SECOND)
        step.do(Store(Jobs(tuple(_row(job, step.now) for job in elastic.history))))
