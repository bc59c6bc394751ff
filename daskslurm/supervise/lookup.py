"""The user's clusters, from the run records and from what Slurm says of their jobs."""

import os
import socket
from dataclasses import dataclass

from daskslurm import text
from daskslurm.errors import DaskSlurmError, UsageError
from daskslurm.rundir import paths
from daskslurm.rundir.paths import JobDirectory, RunDirectory
from daskslurm.rundir.records import Contact, Outcome, Ready, Request
from daskslurm.slurm import commands, queue, task
from daskslurm.slurm import job as slurm_job
from daskslurm.slurm.queue import Entry
from daskslurm.supervise import control

PENDING, STARTING, RUNNING = "pending", "starting", "running"
ENDED, FAILED, KILLED = "ended", "failed", "killed"
# Between the controller's clock and a node's.
_CLOCK_SKEW = 30.0


@dataclass(frozen=True)
class Sighting:
    job: JobDirectory
    state: str
    entry: Entry | None = None
    run: RunDirectory | None = None
    ready: Ready | None = None
    outcome: Outcome | None = None

    @property
    def live(self) -> bool:
        return self.state in (PENDING, STARTING, RUNNING)


def asks_slurm(job: JobDirectory) -> bool:
    return not job.is_local and commands.available("squeue")


def sight(job: JobDirectory, entry: Entry | None) -> Sighting:
    """`entry` is the job's line in the queue, if it has one."""
    if entry and entry.state in ("PENDING", "REQUEUED", "REQUEUE_HOLD"):
        return Sighting(job, PENDING, entry)
    run = _cluster_run(job, bool(entry and entry.live))
    request, outcome = (run.read(Request), run.read(Outcome)) if run else (None, None)
    if entry and entry.live:
        from_before = request and request.created < (entry.start or 0) - _CLOCK_SKEW
        if not request or from_before or (outcome and outcome.requeue):
            return Sighting(job, STARTING, entry)
    if entry and outcome and outcome.requeue:  # COMPLETING, on its way back to the queue
        return Sighting(job, PENDING, entry)
    if outcome:
        return Sighting(job, FAILED if outcome.failures else ENDED, entry, run, outcome=outcome)
    if not (bool(entry and entry.live) if asks_slurm(job) else _may_live(job, run)):
        return Sighting(job, KILLED, entry, run)
    if not run:
        return Sighting(job, STARTING, entry)
    ready = run.read(Ready)
    return Sighting(job, RUNNING if ready else STARTING, entry, run, ready)


def _cluster_run(job: JobDirectory, job_is_live: bool) -> RunDirectory | None:
    """`doctor` and dry runs leave records too, before a job's cluster starts or while it runs."""
    for run in reversed(job.runs()):
        if (request := run.read(Request)) and request.purpose == "up" and not request.settings.get("dry_run"):
            return run
    return None if job_is_live else job.latest_run()


def _may_live(job: JobDirectory, run: RunDirectory | None) -> bool:
    """With no Slurm to ask. Through a tunnel the head is out of reach, so there silence proves nothing."""
    if not job.is_local:
        return run is not None
    prefix, _, launcher = job.id.rpartition("-")
    if prefix != f"local-{socket.gethostname()}":
        return False
    return bool(control.ask(run, "ping")) if run and run.read(Contact) else os.path.exists(f"/proc/{launcher}")


def _clusters() -> list[str]:
    return [slurm_job.cluster_name()] if commands.available("scontrol") else paths.cluster_names()


def everything() -> list[Sighting]:
    """Newest first. Removes records that are past their time."""
    jobs = [job for name in _clusters() for job in JobDirectory.all(name)] if paths.cluster_names() else []
    queued = queue.mine() if jobs and commands.available("squeue") else {}
    jobs += JobDirectory.all(paths.LOCAL)
    sightings = [sight(job, queued.get(job.id)) for job in sorted(jobs, key=JobDirectory.changed, reverse=True)]
    # A local cluster on another host cannot be seen from here, and may be alive.
    elsewhere = [
        one for one in sightings if one.job.is_local and not one.outcome and socket.gethostname() not in one.job.id
    ]
    paths.prune(jobs, {*queued, *(one.job.id for one in sightings if one.live or one in elsewhere)})
    return [one for one in sightings if one.job.path.exists()]


def find(job_id: str | int | None, ended_too: bool = False) -> Sighting:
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
    return sight(job, entry)


def _only(ended_too: bool) -> Sighting:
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
