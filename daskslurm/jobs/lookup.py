"""The user's clusters, from the run records and from what Slurm says of their jobs."""

import os
import socket
from dataclasses import dataclass

from daskslurm import text
from daskslurm.errors import DaskSlurmError, UsageError
from daskslurm.jobs import control
from daskslurm.protocol.hellos import Ping
from daskslurm.rundir import paths
from daskslurm.rundir.paths import JobDirectory, RunDirectory
from daskslurm.rundir.records import Contact, Outcome, Purpose, Ready, Request
from daskslurm.rundir.store import Unreadable
from daskslurm.slurm import commands, queue, task
from daskslurm.slurm import job as slurm_job
from daskslurm.slurm.queue import Entry

PENDING, STARTING, RUNNING, SUSPENDED = "pending", "starting", "running", "suspended"
ENDED, FAILED, KILLED, UNREADABLE = "ended", "failed", "killed", "unreadable"
# Between the controller's clock and a node's.
_CLOCK_SKEW = 30.0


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

    @property
    def live(self) -> bool:
        return self.state in (PENDING, STARTING, RUNNING, SUSPENDED)


def asks_slurm(job: JobDirectory) -> bool:
    return not job.is_local and commands.available("squeue")


def status_of(job: JobDirectory, entry: Entry | None) -> JobStatus:
    """`entry` is the job's line in the queue, if it has one."""
    if entry and entry.state in ("PENDING", "REQUEUED", "REQUEUE_HOLD"):
        return JobStatus(job, PENDING, entry)
    run = _cluster_run(job, entry)
    request = run.read(Request) if run else None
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
        return False
    return bool(control.ask(run, Ping)) if run and run.read(Contact) else os.path.exists(f"/proc/{launcher}")


def _clusters() -> list[str]:
    return [slurm_job.cluster_name()] if commands.available("scontrol") else paths.cluster_names()


def everything() -> list[JobStatus]:
    """Newest first. Removes records that are past their time."""
    jobs = [job for name in _clusters() for job in JobDirectory.all(name)] if paths.cluster_names() else []
    queued = queue.mine() if jobs and commands.available("squeue") else {}
    jobs += JobDirectory.all(paths.LOCAL)
    statuses = [
        _tolerant_status(job, queued.get(job.id)) for job in sorted(jobs, key=JobDirectory.changed, reverse=True)
    ]
    # A local cluster on another host cannot be seen from here, and may be alive.
    elsewhere = [
        one for one in statuses if one.job.is_local and one.state == KILLED and socket.gethostname() not in one.job.id
    ]
    paths.prune(jobs, {*queued, *(one.job.id for one in statuses if one.live or one in elsewhere)})
    return [one for one in statuses if one.job.path.exists()]


def find(job_id: str | int | None, ended_too: bool = False) -> JobStatus:
    """With no id: the one live cluster, or if `ended_too` and there is none, the latest."""
    if job_id is None:
        return _only(ended_too)
    name = str(job_id)
    if not paths.is_job_id(name):
        raise UsageError(f"{name!r} is not a job id", "`daskslurm status` lists yours")
    candidates = [JobDirectory.of(cluster, name) for cluster in (_clusters() if name.isdigit() else [paths.LOCAL])]
    stored = [job for job in candidates if job.id in {one.id for one in JobDirectory.all(job.path.parent.name)}]
    if not (job := next(iter(stored or candidates), None)) or not (stored or asks_slurm(job)):
        raise DaskSlurmError(f"there is no cluster {name} in {text.path(paths.home())}", "check DASKSLURM_HOME")
    entry = queue.mine().get(name) if asks_slurm(job) else None
    if not stored and not entry:
        slurm_job.own(name)  # says whether it is unknown or another user's
    return status_of(job, entry)


def _only(ended_too: bool) -> JobStatus:
    known = everything()
    live = [one for one in known if one.live]
    live = [one for one in live if one.job.id == task.job_id()] or live
    if len(live) > 1:
        names = ", ".join(text.few([one.job.id for one in live], 8))
        raise UsageError(f"you have {len(live)} live clusters: {names}", "name one by its job id")
    if not live and not (ended_too and known):
        raise DaskSlurmError("you have no live cluster", "start one with `daskslurm submit`")
    return (live or known)[0]


def allocation(job_id: str | None) -> slurm_job.Job:
    """For verbs that need the job's nodes and not its cluster, which may have failed or not yet begun."""
    name = job_id or task.job_id() or find(None).job.id
    if not name.isdigit():
        raise UsageError(f"{name!r} is not a Slurm job", "`daskslurm status` lists yours")
    return slurm_job.running(name)
