"""What the keywords of `Cluster` ask for, and getting it: a new job, a new cluster in a held one, or a live cluster."""

import functools
import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from daskslurm import codec
from daskslurm.errors import DaskSlurmError, Status, UsageError
from daskslurm.jobs import lookup, naming, submission, waiting
from daskslurm.jobs.in_place import BackgroundLauncher
from daskslurm.jobs.lease import Lease
from daskslurm.jobs.lookup import JobStatus
from daskslurm.rundir.paths import JobDirectory
from daskslurm.rundir.records import Outcome, Ready
from daskslurm.settings import kinds, other_names
from daskslurm.settings.options import OPTIONS, Settings
from daskslurm.settings.resolve import resolve
from daskslurm.slurm import clusters, commands, task
from daskslurm.slurm import job as slurm_job

# If the kernel dies, nothing else would free a job's nodes before the time limit.
_IDLE_TIMEOUT = "30m"


@dataclass(frozen=True)
class Obtained:
    now: JobStatus
    lease: Lease
    is_new: bool
    name: str | None = None

    def until_ready(self, patience: float, show: Callable[[str], None]) -> tuple[JobStatus, Ready]:
        """If the wait fails or is interrupted, a new cluster ends, unless it is to be kept and has a name."""
        job, launcher = self.now.job, self.lease.launcher

        def check(state: str) -> None:
            if launcher and launcher.has_exited:
                raise waiting.why_gone(replace(self.now, outcome=launcher.run.read(Outcome)))
            show(state)

        try:
            return waiting.until_ready(self.now, patience, check)
        except BaseException as error:
            if not self.is_new:
                raise
            if self.name and not self.lease.owned:
                timed_out = isinstance(error, DaskSlurmError) and error.status == Status.NOT_READY
                if not isinstance(error, DaskSlurmError) or (timed_out and lookup.find(job.full_id).live):
                    _note(f"job {job.id} is kept; `daskslurm down {self.name}` ends it")
                raise
            if launcher:
                self.lease.release()
                raise
            self.lease.disown()
            if isinstance(error, commands.NoAnswer):
                raise waiting.give_up_on(job, error) from None
            # A job that has failed is ending by itself, and should be recorded as failed.
            if not isinstance(error, DaskSlurmError) or lookup.find(job.full_id).live:
                slurm_job.cancel(job.full_id)
            raise


def find_only(job: int | str) -> Obtained:
    now = lookup.find(job)
    return Obtained(now, Lease.on(now), is_new=False)


@dataclass(frozen=True)
class Order:
    given: dict[str, Any]
    settings: Settings
    typed: tuple[str, ...]  # the options that were keywords
    allocation: str | None
    owns: bool | None  # None: only what it starts

    @classmethod
    def of(cls, options: dict[str, Any], allocation: object, shutdown_on_close: object) -> "Order":
        keywords = other_names.from_jobqueue(options)
        given = _set_in_this_process() | keywords
        settings = resolve(given, origin="Cluster()")
        if settings.dry_run:
            raise UsageError("a Cluster cannot be a dry run", "use `daskslurm submit --dry-run`")
        typed = tuple(name for name in OPTIONS if keywords.get(name) is not None)
        owns = None if shutdown_on_close is None else kinds.parse(kinds.BOOLEAN, shutdown_on_close, "shutdown_on_close")
        order = cls(given, settings, typed, None if allocation is None else _job_id(allocation), owns)
        if order.allocation and settings.local:
            raise UsageError("a cluster cannot be both local and in an allocation", "pass one of them")
        if order.allocation and settings.scheduler == "here":
            raise UsageError("a scheduler cannot be both here and in an allocation", "pass one of them")
        if settings.join:
            raise UsageError("a Cluster cannot join another", f"use Cluster.from_name({settings.join!r}).scale(...)")
        if not order.has_own_jobs and (unused := [name for name in typed if OPTIONS[name].verb == "submit"]):
            raise UsageError(f"no job is submitted, so {', '.join(unused)} would have no effect", "leave that out")
        if order.has_own_jobs and settings.idle_timeout is None and "idle_timeout" not in given:
            settings = replace(settings, idle_timeout=kinds.TIMEOUT.parse(_IDLE_TIMEOUT))
            return replace(order, given=given | {"idle_timeout": _IDLE_TIMEOUT}, settings=settings)
        return order

    @property
    def submits(self) -> bool:
        """The job that the scheduler runs in."""
        return not (self.allocation or self.settings.outside_slurm)

    @property
    def has_own_jobs(self) -> bool:
        return not (self.allocation or self.settings.local)

    def obtain(self) -> Obtained:
        started: list[Obtained] = []

        def start() -> JobDirectory:
            started.append(self._start())
            return started[0].now.job

        with naming.turn_in(self._held_job) if self.allocation else nullcontext():
            found = self._in_allocation()
            if not found and self.settings.name:
                found = naming.obtain(self.settings.name, start)
            elif not found:
                start()
        return self._join(found) if found else started[0]

    @functools.cached_property
    def _held_job(self) -> JobDirectory:
        held = lookup.allocation(self.allocation)
        return JobDirectory.of(held.cluster or clusters.local(), held.id)

    def _in_allocation(self) -> JobStatus | None:
        """A job has room for one cluster."""
        if not self.allocation or not (job := self._held_job).path.exists():
            return None
        now = lookup.find(job.full_id)
        if not (now.run and waiting.goes_on(now)):
            return None
        if self.settings.name and not now.is_named(self.settings.name):
            raise DaskSlurmError(f"job {job.id} already holds another cluster", f"`daskslurm down {job.id}` stops it")
        return now

    def _start(self) -> Obtained:
        launcher = None
        if self.submits:
            if task.job_id():
                _note_second_job(task.job_id())
            now = submission.submit(self.given, self.settings, ())
        else:
            launcher = BackgroundLauncher(self.settings, self._held_job if self.allocation else None)
            job = launcher.run.job
            entry = None if job.is_local else lookup.find(job.full_id).entry
            now = JobStatus(job, lookup.STARTING, entry, launcher.run)
        lease = Lease(now, launcher)
        lease.disown() if self.owns is False else lease.own()
        return Obtained(now, lease, is_new=True, name=self.settings.name)

    def _join(self, found: JobStatus) -> Obtained:
        lease = Lease.on(found)
        if self.owns is not None:
            lease.own() if self.owns else lease.disown()
        if differences := self._differences(found):
            cause = f"the live cluster of job {found.job.id} is used as it is, with {'; '.join(differences)}"
            warnings.warn(f"{cause}. For a new one, call shutdown() on it first", stacklevel=2)
        return Obtained(found, lease, is_new=False)

    def _differences(self, found: JobStatus) -> list[str]:
        theirs, ours = found.stored_settings() or {}, codec.plain(self.settings)
        submitted = bool(found.submission) or theirs.get("scheduler") == "here"  # or sbatch's options are not known
        differences = [
            f"another {name}"
            if OPTIONS[name].kind in kinds.MAY_BE_SECRET
            else f"{name}={theirs[name]!r}, not {ours[name]!r}"
            for name in self.typed
            if name in theirs and theirs[name] != ours[name] and (submitted or OPTIONS[name].verb == "up")
        ]
        if self.has_own_jobs and theirs.get("local"):
            differences.append("local=True, not False")
        elif not submitted and (unused := [name for name in self.typed if OPTIONS[name].verb == "submit"]):
            differences.append(f"what that job asked Slurm for, not the {', '.join(unused)} given here")
        if self.allocation and found.job != (held := self._held_job):
            differences.append(f"its own nodes, not those of job {held.id}")
        return differences


def _job_id(allocation: object) -> str:
    word = kinds.parse(kinds.TEXT, allocation, "allocation").strip()
    if word.lower() == "current":
        if not task.job_id():
            fix = "leave allocation out to submit a job, or pass the id of one that runs"
            raise UsageError('allocation is "current", but this process is in no Slurm job', fix)
        return f"{task.job_id()};{task.cluster_name()}".rstrip(";")
    if not lookup.is_id(word):
        raise UsageError(f"bad value {allocation!r} for allocation", 'use "current", or the id of a job that runs')
    return str(word)


@functools.cache
def _note_second_job(job_id: str) -> None:
    _note(f'this process is in job {job_id}, and is queueing another; allocation="current" would use that one\'s nodes')


def _note(note: str) -> None:
    print(f"daskslurm: note: {note}", file=sys.stderr)


def _set_in_this_process() -> dict[str, Any]:
    """What `dask.config.set` has changed under `daskslurm`, which the job could not see by itself."""
    if not (config := sys.modules.get("dask.config")):
        return {}
    stored = config.collect().get("daskslurm") or {}
    current = config.get("daskslurm", None) or {}
    changed = {name: value for name, value in current.items() if stored.get(name) != value}
    return {name.replace("-", "_"): value for name, value in changed.items() if name != "presets"}
