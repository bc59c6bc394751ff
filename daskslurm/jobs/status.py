"""The status of one job's cluster, from its records and from what Slurm says of the job."""

import os
import socket
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from functools import cached_property
from typing import Any

from daskslurm.jobs import control
from daskslurm.protocol.hellos import Ping
from daskslurm.rundir import store
from daskslurm.rundir.paths import JobDirectory, RunDirectory
from daskslurm.rundir.records import Contact, Outcome, Phase, Progress, Purpose, Ready, Request, Submission
from daskslurm.rundir.store import Unreadable
from daskslurm.slurm import commands, queue
from daskslurm.slurm import job as slurm_job
from daskslurm.slurm.job import SlurmJob

_CLOCK_SKEW = 30.0  # between the controller's clock and a node's
_ID_REUSED_AFTER = 600.0  # at the earliest


class State(StrEnum):
    """The values are shown by `daskslurm status`."""

    PENDING = auto()
    STARTING = auto()
    RUNNING = auto()
    SUSPENDED = auto()
    ENDED = auto()
    FAILED = auto()
    KILLED = auto()
    UNREADABLE = auto()


@dataclass(frozen=True)
class ClusterStatus:
    """A job's cluster, as it is seen from outside at one moment."""

    job: JobDirectory
    state: State
    entry: SlurmJob | None = None
    run: RunDirectory | None = None
    ready: Ready | None = None
    outcome: Outcome | None = None
    problem: Unreadable | None = None
    part_of: str | None = None  # the cluster that this job has joined

    @property
    def live(self) -> bool:
        return self.state in (State.PENDING, State.STARTING, State.RUNNING, State.SUSPENDED)

    @property
    def may_be_live(self) -> bool:
        """Whether it is live, or has unreadable records and has not been seen to end."""
        if self.state != State.UNREADABLE:
            return self.live
        if asks_slurm(self.job):
            return bool(self.entry and self.entry.live)
        return _has_launcher(self.job) if is_of_this_host(self.job) else not has_ended(self.job)

    @cached_property
    def submission(self) -> Submission | None:
        """The record of its submission, unless that is of an earlier job with this id."""
        record = self.job.read(Submission)
        if record and self.entry and record.created < self.entry.submitted - _ID_REUSED_AFTER:
            seen = commands.retried(lambda: slurm_job.describe(self.job.full_id))
            return record if seen and seen.restarts else None
        return record

    def stored_settings(self) -> dict[str, Any] | None:
        """Return the cluster's settings. Those of a submission include sbatch's options."""
        request = self.run.read(Request) if self.run else None
        return (self.submission and self.submission.settings) or (request.settings if request else None)

    def is_named(self, name: str) -> bool:
        """Return whether it has that name now. An allocation may go on to another cluster, and Slurm reuses ids."""
        return (self.stored_settings() or {}).get("name") == name


def asks_slurm(job: JobDirectory) -> bool:
    return not job.is_local and commands.available("squeue")


def status_of(job: JobDirectory, entry: SlurmJob | None) -> ClusterStatus:
    """Read the cluster's status. `entry` is the job's line in the queue, if it has one."""
    if entry and entry.state in slurm_job.PENDING:
        return ClusterStatus(job, State.PENDING, entry)
    run = _cluster_run(job, entry)
    request = run.read(Request) if run else None
    found = _status_of_run(job, entry, run, request)
    if not (found.run and request and request.joins):
        return found
    has_joined = found.state == State.STARTING and (found.run.read(Progress) or Progress("")).phase == Phase.RUNNING
    return replace(found, state=State.RUNNING if has_joined else found.state, part_of=request.joins.job)


def _status_of_run(
    job: JobDirectory, entry: SlurmJob | None, run: RunDirectory | None, request: Request | None
) -> ClusterStatus:
    from_before = entry and entry.live and request and request.created < (entry.start or 0) - _CLOCK_SKEW
    outcome = run.read(Outcome) if run and not from_before else None
    if entry and entry.live and (not request or from_before or (outcome and outcome.requeue)):
        return ClusterStatus(job, State.SUSPENDED if entry.state in slurm_job.SUSPENDED else State.STARTING, entry)
    if entry and outcome and outcome.requeue:  # It is on its way back to the queue.
        return ClusterStatus(job, State.PENDING, entry)
    if outcome:
        return ClusterStatus(job, State.FAILED if outcome.failures else State.ENDED, entry, run, outcome=outcome)
    if not (bool(entry and entry.live) if asks_slurm(job) else _may_live(job, run)):
        return ClusterStatus(job, State.KILLED, entry, run)
    ready = run.read(Ready) if run else None
    if entry and entry.state in slurm_job.SUSPENDED:
        return ClusterStatus(job, State.SUSPENDED, entry, run, ready)
    return ClusterStatus(job, State.RUNNING if ready else State.STARTING, entry, run, ready)


def status_or_unreadable(job: JobDirectory, entry: SlurmJob | None) -> ClusterStatus:
    """Read the status without raising, since one job's bad record must not keep the user from the others."""
    try:
        return status_of(job, entry)
    except Unreadable as error:
        return ClusterStatus(job, State.UNREADABLE, entry, problem=error)


def was_killed(found: ClusterStatus) -> bool:
    """Return whether a head that has not answered was killed, with no record of that, in a job that goes on.

    Both signs are needed, since a firewall can refuse a live head's port, and squeue may leave a step out.
    """
    job, run = found.job, found.run
    if not (run and asks_slurm(job) and (contact := run.read(Contact)) and contact.step):
        return False
    with suppress(commands.NoAnswer, commands.Rejected):
        is_gone = control.is_refused(contact) and contact.step not in queue.steps(job.id, job.cluster)
        return is_gone and Outcome.FILE not in store.listing(run.path)
    return False


def _cluster_run(job: JobDirectory, entry: SlurmJob | None) -> RunDirectory | None:
    """Return the run that is the job's cluster. `doctor` and dry runs leave records too."""
    live_since = (entry.start or 0) - _CLOCK_SKEW if entry and entry.live else None
    for run in reversed(job.runs()):
        try:
            request = run.read(Request)
        except Unreadable:
            if live_since and run.changed() < live_since:  # An earlier job had this id.
                continue
            raise
        if request and request.purpose is Purpose.UP and not request.settings.get("dry_run"):
            return run
    return job.latest_run() if live_since is None else None


def _may_live(job: JobDirectory, run: RunDirectory | None) -> bool:
    """Judge whether the cluster lives, with no Slurm to ask. Through a tunnel, the head's silence proves nothing."""
    if not job.is_local:
        return run is not None
    if not is_of_this_host(job):
        request = run.read(Request) if run else None
        return bool(run and request and request.settings.get("scheduler") == "here" and control.ask(run, Ping))
    return bool(control.ask(run, Ping)) if run and run.read(Contact) else _has_launcher(job)


def is_of_this_host(job: JobDirectory) -> bool:
    return job.is_local and job.local_host == socket.gethostname()


def _has_launcher(job: JobDirectory) -> bool:
    return os.path.exists(f"/proc/{job.id.rpartition('-')[2]}")


def has_ended(job: JobDirectory) -> bool:
    return bool((run := job.latest_run()) and (run.path / Outcome.FILE).exists())
