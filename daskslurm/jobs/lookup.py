"""Listing the user's clusters, and finding one by its job id or its name."""

import itertools
import re
import sys
from collections.abc import Iterator
from contextlib import suppress

from daskslurm import text
from daskslurm.errors import DaskSlurmError, UsageError
from daskslurm.jobs.status import (
    ClusterStatus,
    State,
    asks_slurm,
    has_ended,
    is_of_this_host,
    status_of,
    status_or_unreadable,
)
from daskslurm.rundir import names, paths
from daskslurm.rundir.paths import JobDirectory
from daskslurm.rundir.records import Request
from daskslurm.rundir.store import Unreadable
from daskslurm.slurm import clusters, commands, queue, task
from daskslurm.slurm import job as slurm_job
from daskslurm.slurm.job import SlurmJob

_RECENT = 20  # of each Slurm cluster's jobs that have left the queue
# This matches a job or a task of an array, and then perhaps a component, a step and a cluster.
_SLURM_ID = re.compile(r"(\d+(?:_\d+)?)(?:\+\d+)?(?:\.(?:\d+|batch|extern|interactive))?(?:;(\w[\w.-]*))?")


def _queue(cluster: str) -> dict[str, SlurmJob] | None:
    """Return the user's queue, or None for a Slurm cluster that only shares the home directory with this one."""
    if not commands.available("squeue"):
        return {}
    if cluster == clusters.local():
        return queue.mine()
    try:
        return queue.mine(cluster, once=True)
    except commands.NoAnswer as error:
        print(f"daskslurm: warning: the jobs of cluster {cluster} are left out: {error.cause}", file=sys.stderr)
    except commands.Rejected:
        pass
    return None


def _of_cluster(cluster: str, most_ended: int | None) -> list[ClusterStatus]:
    """Read every job that may be live, and only the newest of the others."""
    if (queued := {} if cluster == paths.LOCAL else _queue(cluster)) is None:
        return []
    ended = paths.local_ends() if cluster == paths.LOCAL else {}
    open_jobs, others = list[JobDirectory](), list[JobDirectory]()
    slurm_knows = cluster != paths.LOCAL and commands.available("squeue")
    for job in JobDirectory.newest_first(cluster):
        is_over = job.id not in queued if slurm_knows else job.id in ended
        (others if is_over else open_jobs).append(job)

    def clusters_in(jobs: list[JobDirectory]) -> Iterator[ClusterStatus]:
        return (one for job in jobs if not (one := status_or_unreadable(job, queued.get(job.id))).part_of)

    return [*clusters_in(open_jobs), *itertools.islice(clusters_in(others), most_ended)]


def known_clusters(most_ended: int | None = _RECENT) -> list[ClusterStatus]:
    """Return the clusters, newest first, without the jobs that have joined another's cluster."""
    statuses = [one for cluster in (*paths.cluster_names(), paths.LOCAL) for one in _of_cluster(cluster, most_ended)]
    return sorted(statuses, key=lambda one: one.job.changed(), reverse=True)


def prune() -> None:
    """Remove some of the records that are past their time."""
    for cluster in (*paths.cluster_names(), paths.LOCAL):
        expired = [job for job in paths.few_to_prune(JobDirectory.all(cluster)) if job.is_expired()]
        if not expired or (queued := {} if cluster == paths.LOCAL else _queue(cluster)) is None:
            continue
        for job in (job for job in expired if job.id not in queued):
            status = status_or_unreadable(job, None)
            # A local cluster on another host cannot be seen from here, and may be alive.
            if not (status.live or (job.is_local and status.state == State.KILLED and not is_of_this_host(job))):
                job.remove()
    names.prune()


def shown_id(job: JobDirectory) -> str:
    """Return the job's id, with its Slurm cluster if that is not the local one."""
    return job.full_id if asks_slurm(job) and clusters.options(job.cluster) else job.id


def is_id(name: str) -> bool:
    return paths.is_job_id(name) or bool(_SLURM_ID.fullmatch(name))


def _split(name: str) -> tuple[str, str]:
    """Return the job without its step, and its Slurm cluster if one is named."""
    return (match[1], match[2] or "") if (match := _SLURM_ID.fullmatch(name)) else (name, "")


def _usual_clusters() -> list[str]:
    """Return the Slurm clusters on which a job with no record yet may be."""
    if not commands.available("squeue"):
        return []
    named = clusters.asked_for().split(",")
    return list(dict.fromkeys([*(name for name in named if name not in ("", "all")), clusters.current()]))


def _array_task(name: str, named: str) -> ClusterStatus:
    """Find a task of an array. Records go by a job's own id, which a task gets as it starts."""
    for cluster in [named] if named else _usual_clusters():
        if commands.available("squeue") and (entry := queue.array_task(name, cluster)):
            if entry.state in slurm_job.PENDING:
                return ClusterStatus(JobDirectory.of(cluster, name), State.PENDING, entry)
            return find(f"{entry.id};{cluster}")
    for job in (job for one in ([named] if named else paths.cluster_names()) for job in JobDirectory.newest_first(one)):
        with suppress(Unreadable):
            request = run.read(Request) if (run := job.latest_run()) else None
            if request and name in (request.array_task, task.array_task(request.job_variables)):
                return find(job.full_id)
    raise DaskSlurmError(f"Slurm knows no job {name}", "see `squeue --me --array` for your jobs")


def find(job_id: str | int | None, ended_too: bool = False) -> ClusterStatus:
    """Find a cluster. With no id, that is the only live one, or with `ended_too` and none live, the latest."""
    if job_id is None:
        return _only(ended_too)
    name, named = _split(str(job_id))
    if tasks := re.fullmatch(r"(\d+)_\[(\d+)(.*)\]", name):  # as squeue shows those that wait
        if tasks[3].partition("%")[0]:
            raise UsageError(f"{name} is several jobs", f"name one, as in {tasks[1]}_{tasks[2]}")
        name = f"{tasks[1]}_{tasks[2]}"
    if not is_id(name):
        return _by_name(name)
    if not paths.is_job_id(name):
        return _array_task(name, named)
    if found := _locate(name, named):
        return status_or_unreadable(*found)
    if not name.isdigit() or not commands.available("squeue"):
        raise DaskSlurmError(f"there is no cluster {name} in {text.path(paths.home())}", "check DASKSLURM_HOME")
    slurm_job.own(f"{name};{named}")  # This raises if it is unknown or another user's.
    return status_of(JobDirectory.of(named or clusters.local(), name), None)


def holder(name: str) -> ClusterStatus | None:
    """Return the latest cluster of that name, live or not."""
    job = names.job_of(name)
    found = find(job.full_id) if job and job.exists() else None
    if found and found.problem and found.may_be_live:  # The name must not go to a second cluster.
        return found
    return found if found and found.is_named(name) else None


def _by_name(name: str) -> ClusterStatus:
    if found := holder(name):
        return found
    if job := names.job_of(name):
        raise DaskSlurmError(f"the cluster {name} of job {job.id} has ended", "start a new one")
    raise UsageError(f"{name!r} is not a job id, nor the name of a cluster", "`daskslurm status` lists yours")


def _locate(name: str, named: str) -> tuple[JobDirectory, SlurmJob | None] | None:
    """Find a job that two Slurm clusters may each have. One in the queue comes first, then one with records."""
    if not name.isdigit():
        return (job, None) if (job := JobDirectory.of(paths.LOCAL, name)).exists() else None
    stored = [job for cluster in paths.cluster_names() if (job := JobDirectory.of(cluster, name)).exists()]
    stored.sort(key=JobDirectory.changed, reverse=True)
    found, unseen = [], []
    for cluster in [named] if named else dict.fromkeys([*(job.cluster for job in stored), *_usual_clusters()]):
        job = JobDirectory.of(cluster, name)
        queued = queue.mine(cluster) if named and asks_slurm(job) else _queue(cluster)
        if queued is None:
            unseen += [job] if job in stored and not has_ended(job) else []
        elif name in queued or job in stored:
            found.append((job, queued.get(name)))
    live = [job for job, entry in found if entry and (job in stored or unseen)] + unseen
    if len(live) > 1:
        raise UsageError(f"you have a job {name} on {len(live)} Slurm clusters", f"name one, as in '{live[0].full_id}'")
    return min(found, key=lambda pair: pair[1] is None, default=None)


def _is_a_cluster(status: ClusterStatus) -> bool:
    """Return False for a job that was submitted to join another's cluster."""
    with suppress(Unreadable):
        return not (status.stored_settings() or {}).get("join")
    return True


def _only(ended_too: bool) -> ClusterStatus:
    known = known_clusters(_RECENT if ended_too else 0)
    live = [one for one in known if one.may_be_live and _is_a_cluster(one)]
    live = [one for one in live if (one.job.id, one.job.cluster) == (task.job_id(), task.cluster_name())] or live
    if len(live) > 1:
        ids = ", ".join(text.few([shown_id(one.job) for one in live], 8))
        raise UsageError(f"you have {len(live)} live clusters: {ids}", "name one by its job id")
    if not live and not (ended_too and known):
        raise DaskSlurmError("you have no live cluster", "start one with `daskslurm submit`")
    return (live or known)[0]


def allocation(job_id: str | None) -> slurm_job.SlurmJob:
    """Find a running job, for verbs that need its nodes. Its cluster may have failed, or not yet begun."""
    if not job_id and task.job_id():
        return slurm_job.running(task.job_id())
    name, named = _split(find(job_id).job.full_id if not job_id or names.is_name(job_id) else job_id)
    if is_id(name) and not paths.is_job_id(name):
        name, named = _split(_array_task(name, named).job.full_id)
        if not name.isdigit():
            raise DaskSlurmError(f"job {name} is still in the queue", "try again once it runs")
    if not name.isdigit():
        raise UsageError(f"{name!r} is not a Slurm job", "`daskslurm status` lists yours")
    found = None if named else _locate(name, named)
    return slurm_job.running(found[0].full_id if found else f"{name};{named}")
