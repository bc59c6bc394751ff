"""The user's clusters, from the run records and from what Slurm says of their jobs."""

import os
import re
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from daskslurm import text
from daskslurm.errors import DaskSlurmError, UsageError
from daskslurm.jobs import control
from daskslurm.protocol.hellos import Ping
from daskslurm.rundir import names, paths
from daskslurm.rundir.paths import JobDirectory, RunDirectory
from daskslurm.rundir.records import Contact, Outcome, Phase, Progress, Purpose, Ready, Request, Submission
from daskslurm.rundir.store import Unreadable
from daskslurm.slurm import clusters, commands, queue, task
from daskslurm.slurm import job as slurm_job
from daskslurm.slurm.queue import Entry

PENDING, STARTING, RUNNING, SUSPENDED = "pending", "starting", "running", "suspended"
ENDED, FAILED, KILLED, UNREADABLE = "ended", "failed", "killed", "unreadable"
# Between the controller's clock and a node's.
_CLOCK_SKEW = 30.0
_ID_REUSED_AFTER = 600.0  # at the earliest
# A job or a task of an array, and then perhaps a component, a step and a cluster.
_SLURM_ID = re.compile(r"(\d+(?:_\d+)?)(?:\+\d+)?(?:\.(?:\d+|batch|extern|interactive))?(?:;(\w[\w.-]*))?")


@dataclass(frozen=True)
class JobStatus:
    """A job's cluster, as it is seen from outside at one moment."""

    job: JobDirectory
    state: str
    entry: Entry | None = None
    run: RunDirectory | None = None
    ready: Ready | None = None
    outcome: Outcome | None = None
    problem: Unreadable | None = None
    part_of: str | None = None  # the cluster that this job has joined

    @property
    def live(self) -> bool:
        return self.state in (PENDING, STARTING, RUNNING, SUSPENDED)

    @cached_property
    def submission(self) -> Submission | None:
        """None too if the record is of an earlier job with this id."""
        record = self.job.read(Submission)
        if record and self.entry and record.created < (self.entry.submitted or 0) - _ID_REUSED_AFTER:
            seen = commands.retried(lambda: slurm_job.describe(self.job.full_id))
            return record if seen and seen.restarts else None
        return record

    def stored_settings(self) -> dict[str, Any] | None:
        """Those of a submission include sbatch's."""
        request = self.run.read(Request) if self.run else None
        return (self.submission and self.submission.settings) or (request.settings if request else None)

    def is_named(self, name: str) -> bool:
        """An allocation may have gone on to another cluster, and Slurm uses ids again."""
        return (self.stored_settings() or {}).get("name") == name


def asks_slurm(job: JobDirectory) -> bool:
    return not job.is_local and commands.available("squeue")


def status_of(job: JobDirectory, entry: Entry | None) -> JobStatus:
    """`entry` is the job's line in the queue, if it has one."""
    if entry and entry.state in ("PENDING", "REQUEUED", "REQUEUE_HOLD"):
        return JobStatus(job, PENDING, entry)
    run = _cluster_run(job, entry)
    request = run.read(Request) if run else None
    found = _status_of_run(job, entry, run, request)
    if not (found.run and request and request.joins):
        return found
    has_joined = found.state == STARTING and (found.run.read(Progress) or Progress("")).phase == Phase.RUNNING
    return replace(found, state=RUNNING if has_joined else found.state, part_of=request.joins.job)


def _status_of_run(
    job: JobDirectory, entry: Entry | None, run: RunDirectory | None, request: Request | None
) -> JobStatus:
    from_before = entry and entry.live and request and request.created < (entry.start or 0) - _CLOCK_SKEW
    outcome = run.read(Outcome) if run and not from_before else None
    if entry and entry.live and (not request or from_before or (outcome and outcome.requeue)):
        return JobStatus(job, SUSPENDED if entry.state in slurm_job.SUSPENDED else STARTING, entry)
    if entry and outcome and outcome.requeue:  # COMPLETING, on its way back to the queue
        return JobStatus(job, PENDING, entry)
    if outcome:
        return JobStatus(job, FAILED if outcome.failures else ENDED, entry, run, outcome=outcome)
    if not (bool(entry and entry.live) if asks_slurm(job) else _may_live(job, run)):
        return JobStatus(job, KILLED, entry, run)
    ready = run.read(Ready) if run else None
    if entry and entry.state in slurm_job.SUSPENDED:
        return JobStatus(job, SUSPENDED, entry, run, ready)
    return JobStatus(job, RUNNING if ready else STARTING, entry, run, ready)


def _tolerant_status(job: JobDirectory, entry: Entry | None) -> JobStatus:
    """One job's bad record must not keep the user from the others."""
    try:
        return status_of(job, entry)
    except Unreadable as error:
        return JobStatus(job, UNREADABLE, entry, problem=error)


def _cluster_run(job: JobDirectory, entry: Entry | None) -> RunDirectory | None:
    """`doctor` and dry runs leave records too, before a job's cluster starts or while it runs."""
    live_since = (entry.start or 0) - _CLOCK_SKEW if entry and entry.live else None
    for run in reversed(job.runs()):
        try:
            request = run.read(Request)
        except Unreadable:
            if live_since and run.changed() < live_since:  # an earlier job had this id
                continue
            raise
        if request and request.purpose is Purpose.UP and not request.settings.get("dry_run"):
            return run
    return job.latest_run() if live_since is None else None


def _may_live(job: JobDirectory, run: RunDirectory | None) -> bool:
    """With no Slurm to ask. Through a tunnel the head is out of reach, so there silence proves nothing."""
    if not job.is_local:
        return run is not None
    prefix, _, launcher = job.id.rpartition("-")
    if prefix != f"local-{socket.gethostname()}":
        request = run.read(Request) if run else None
        return bool(run and request and request.settings.get("scheduler") == "here" and control.ask(run, Ping))
    return bool(control.ask(run, Ping)) if run and run.read(Contact) else os.path.exists(f"/proc/{launcher}")


def _queue(cluster: str) -> dict[str, Entry] | None:
    """None for a cluster that cannot be asked from here. Some only share the home directory with this one."""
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


def _of_cluster(cluster: str) -> list[JobStatus]:
    """Removes records that are past their time."""
    jobs = JobDirectory.all(cluster)
    if (queued := {} if cluster == paths.LOCAL else _queue(cluster)) is None:
        return []
    statuses = [_tolerant_status(job, queued.get(job.id)) for job in jobs]
    # A local cluster on another host cannot be seen from here, and may be alive.
    elsewhere = [
        one for one in statuses if one.job.is_local and one.state == KILLED and socket.gethostname() not in one.job.id
    ]
    paths.prune(jobs, {*queued, *(one.job.id for one in statuses if one.live or one in elsewhere)})
    return [one for one in statuses if one.job.path.exists()]


def everything() -> list[JobStatus]:
    """Newest first, without the jobs that have joined another's cluster."""
    statuses = [one for cluster in (*paths.cluster_names(), paths.LOCAL) for one in _of_cluster(cluster)]
    names.prune()
    return sorted((one for one in statuses if not one.part_of), key=lambda one: one.job.changed(), reverse=True)


def shown_id(job: JobDirectory) -> str:
    """With its cluster only if that is another."""
    return job.full_id if asks_slurm(job) and clusters.options(job.cluster) else job.id


def is_id(name: str) -> bool:
    return paths.is_job_id(name) or bool(_SLURM_ID.fullmatch(name))


def _split(name: str) -> tuple[str, str]:
    """The job without its step, and its cluster if one is named."""
    return (match[1], match[2] or "") if (match := _SLURM_ID.fullmatch(name)) else (name, "")


def _usual_clusters() -> list[str]:
    """Where a job may be that has left no record yet."""
    if not commands.available("squeue"):
        return []
    named = clusters.asked_for().split(",")
    return list(dict.fromkeys([*(name for name in named if name not in ("", "all")), clusters.current()]))


def _array_task(name: str, named: str) -> JobStatus:
    """Records go by a job's own id, which a task gets as it starts."""
    for cluster in [named] if named else _usual_clusters():
        if commands.available("squeue") and (entry := queue.array_task(name, cluster)):
            if entry.state == "PENDING":
                return JobStatus(JobDirectory.of(cluster, name), PENDING, entry)
            return find(f"{entry.id};{cluster}")
    jobs = [job for cluster in ([named] if named else paths.cluster_names()) for job in JobDirectory.all(cluster)]
    for job in sorted(jobs, key=JobDirectory.changed, reverse=True):
        with suppress(Unreadable):
            request = run.read(Request) if (run := job.latest_run()) else None
            if request and name in (request.array_task, task.array_task(request.job_variables)):
                return find(job.full_id)
    raise DaskSlurmError(f"Slurm knows no job {name}", "see `squeue --me --array` for your jobs")


def find(job_id: str | int | None, ended_too: bool = False) -> JobStatus:
    """With no id: the one live cluster, or if `ended_too` and there is none, the latest."""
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
        return status_of(*found)
    if not name.isdigit() or not commands.available("squeue"):
        raise DaskSlurmError(f"there is no cluster {name} in {text.path(paths.home())}", "check DASKSLURM_HOME")
    slurm_job.own(f"{name};{named}")  # says whether it is unknown or another user's
    return status_of(JobDirectory.of(named or clusters.local(), name), None)


def holder(name: str) -> JobStatus | None:
    """The latest cluster of that name, live or not."""
    job = names.job_of(name)
    found = find(job.full_id) if job and job.path.exists() else None
    return found if found and found.is_named(name) else None


def _by_name(name: str) -> JobStatus:
    if found := holder(name):
        return found
    if job := names.job_of(name):
        raise DaskSlurmError(f"the cluster {name} of job {job.id} has ended", "start a new one")
    raise UsageError(f"{name!r} is not a job id, nor the name of a cluster", "`daskslurm status` lists yours")


def _locate(name: str, named: str) -> tuple[JobDirectory, Entry | None] | None:
    """Two Slurm clusters may each have a job of this id. One in the queue comes first, then one with records."""
    if not name.isdigit():
        return next(((job, None) for job in JobDirectory.all(paths.LOCAL) if job.id == name), None)
    stored = [job for cluster in paths.cluster_names() for job in JobDirectory.all(cluster) if job.id == name]
    stored.sort(key=JobDirectory.changed, reverse=True)
    found, unseen = [], []
    for cluster in [named] if named else dict.fromkeys([*(job.cluster for job in stored), *_usual_clusters()]):
        job = JobDirectory.of(cluster, name)
        queued = queue.mine(cluster) if named and asks_slurm(job) else _queue(cluster)
        if queued is None:
            unseen += [job] if job in stored and not _has_ended(job) else []
        elif name in queued or job in stored:
            found.append((job, queued.get(name)))
    live = [job for job, entry in found if entry and (job in stored or unseen)] + unseen
    if len(live) > 1:
        raise UsageError(f"you have a job {name} on {len(live)} Slurm clusters", f"name one, as in '{live[0].full_id}'")
    return min(found, key=lambda pair: pair[1] is None, default=None)


def _has_ended(job: JobDirectory) -> bool:
    return bool((run := job.latest_run()) and (run.path / Outcome.FILE).exists())


def _only(ended_too: bool) -> JobStatus:
    known = everything()
    live = [one for one in known if one.live and not (one.stored_settings() or {}).get("join")]
    live = [one for one in live if (one.job.id, one.job.cluster) == (task.job_id(), task.cluster_name())] or live
    if len(live) > 1:
        ids = ", ".join(text.few([shown_id(one.job) for one in live], 8))
        raise UsageError(f"you have {len(live)} live clusters: {ids}", "name one by its job id")
    if not live and not (ended_too and known):
        raise DaskSlurmError("you have no live cluster", "start one with `daskslurm submit`")
    return (live or known)[0]


def allocation(job_id: str | None) -> slurm_job.Job:
    """For verbs that need the job's nodes and not its cluster, which may have failed or not yet begun."""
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
