"""What the keywords of `Cluster` ask for, and getting it: a new job, a new cluster in a held one, or a live cluster."""

import functools
import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

from daskslurm import codec
from daskslurm.client import dashboard
from daskslurm.client.background_launcher import BackgroundLauncher
from daskslurm.client.lease import Lease
from daskslurm.errors import DaskSlurmError, Mistakes, Status, UsageError
from daskslurm.jobs import lookup, naming, submission, waiting
from daskslurm.jobs.status import ClusterStatus, State
from daskslurm.rundir.paths import JobDirectory
from daskslurm.rundir.records import Outcome, Ready
from daskslurm.settings import kinds, other_names
from daskslurm.settings.options import OPTIONS, Settings
from daskslurm.settings.resolve import parse, resolve
from daskslurm.settings.sources import Source
from daskslurm.slurm import clusters, commands, task
from daskslurm.slurm import job as slurm_job

# If the kernel dies, nothing else would free a job's nodes before the time limit.
_IDLE_TIMEOUT = "30m"
_unnamed: list[JobDirectory] = []  # the clusters that this process has started, and that may still be live


@dataclass(frozen=True)
class AcquiredCluster:
    current: ClusterStatus
    lease: Lease
    is_new: bool
    name: str | None = None

    def until_ready(self, timeout: float, show: Callable[[str], None]) -> tuple[ClusterStatus, Ready]:
        """Wait for the cluster. If that fails or is interrupted, a new one ends, unless it is kept and has a name."""
        job, launcher = self.current.job, self.lease.launcher

        def check(state: str) -> None:
            if launcher and launcher.has_exited:
                raise waiting.why_gone(replace(self.current, outcome=launcher.run.read(Outcome)))
            show(state)

        try:
            return waiting.until_ready(self.current, timeout, check)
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
            self.lease.keep_running()
            if isinstance(error, commands.NoAnswer):
                raise waiting.cancel_untracked(job, error) from None
            # A job that has failed is ending by itself, and should be recorded as failed.
            if not isinstance(error, DaskSlurmError) or lookup.find(job.full_id).live:
                slurm_job.cancel(job.full_id)
            raise


def find_only(job: int | str) -> AcquiredCluster:
    current = lookup.find(job)
    return AcquiredCluster(current, Lease.on(current), is_new=False)


@dataclass(frozen=True)
class ClusterRequest:
    given: dict[str, Any]
    settings: Settings
    typed: tuple[str, ...]  # the options that were keywords
    allocation: str | None
    owns: bool | None  # With None, it owns only a cluster that it starts.

    @classmethod
    def of(cls, options: dict[str, Any], allocation: object, shutdown_on_close: object) -> "ClusterRequest":
        mistakes = Mistakes()
        keywords = other_names.from_jobqueue(options, mistakes)
        parse(Source("Cluster()", keywords, {}), mistakes)
        mistakes.raise_if_any()
        given = set_in_this_process() | keywords
        settings = resolve(given, origin="Cluster()")
        if settings.dry_run:
            raise UsageError("a Cluster cannot be a dry run", "use `daskslurm submit --dry-run`")
        typed = tuple(name for name in OPTIONS if keywords.get(name) is not None)
        owns = None if shutdown_on_close is None else kinds.parse(kinds.BOOLEAN, shutdown_on_close, "shutdown_on_close")
        request = cls(given, settings, typed, None if allocation is None else _job_id(allocation), owns)
        if request.allocation and settings.local:
            raise UsageError("a cluster cannot be both local and in an allocation", "pass one of them")
        if request.allocation and settings.scheduler == "here":
            raise UsageError("a scheduler cannot be both here and in an allocation", "pass one of them")
        if settings.join:
            raise UsageError("a Cluster cannot join another", f"use Cluster.from_name({settings.join!r}).scale(...)")
        if not request.has_own_jobs and (unused := [name for name in typed if OPTIONS[name].verb == "submit"]):
            raise UsageError(f"no job is submitted, so {', '.join(unused)} would have no effect", "leave that out")
        if request.has_own_jobs and settings.idle_timeout is None and "idle_timeout" not in given:
            settings = replace(settings, idle_timeout=kinds.TIMEOUT.parse(_IDLE_TIMEOUT))
            return replace(request, given=given | {"idle_timeout": _IDLE_TIMEOUT}, settings=settings)
        return request

    @property
    def submits(self) -> bool:
        """Whether a job is submitted for the scheduler."""
        return not (self.allocation or self.settings.outside_slurm)

    @property
    def has_own_jobs(self) -> bool:
        return not (self.allocation or self.settings.local)

    def acquire(self) -> AcquiredCluster:
        started: list[AcquiredCluster] = []

        def start() -> JobDirectory:
            started.append(self._start())
            return started[0].current.job

        with naming.locked(self._held_job) if self.allocation else nullcontext():
            found = self._in_allocation()
            if not found and self.settings.name:
                found = naming.obtain(self.settings.name, start)
            elif not found:
                start()
        return self._reuse(found) if found else started[0]

    @functools.cached_property
    def _held_job(self) -> JobDirectory:
        held = lookup.allocation(self.allocation)
        return JobDirectory.of(held.cluster or clusters.local(), held.id)

    def _in_allocation(self) -> ClusterStatus | None:
        """Return the live cluster of the held job, which has room for only one."""
        if not self.allocation or not (job := self._held_job).path.exists():
            return None
        current = lookup.find(job.full_id)
        if not (current.run and waiting.stays_live(current)):
            return None
        if self.settings.name and not current.is_named(self.settings.name):
            raise DaskSlurmError(f"job {job.id} already holds another cluster", f"`daskslurm down {job.id}` stops it")
        return current

    def _start(self) -> AcquiredCluster:
        launcher = None
        could_be_named = self.has_own_jobs and not (self.settings.name or self.settings.is_jobqueue)
        if could_be_named:
            _warn_of_earlier_cluster()
        if self.submits:
            if task.job_id():
                _note_second_job(task.job_id())
            current = submission.submit(self.given, self.settings, ())
        else:
            launcher = BackgroundLauncher(self.settings, self._held_job if self.allocation else None)
            job = launcher.run.job
            entry = None if job.is_local else lookup.find(job.full_id).entry
            current = ClusterStatus(job, State.STARTING, entry, launcher.run)
        lease = Lease(current, launcher)
        # The side bar's Shutdown button calls close(), and must stop the cluster whoever else holds it.
        if self.owns is False:
            lease.keep_running()
        else:
            lease.own(outright=bool(self.owns or dashboard.side_bar_template()))
        if could_be_named:
            _unnamed.append(current.job)
        return AcquiredCluster(current, lease, is_new=True, name=self.settings.name)

    def _reuse(self, found: ClusterStatus) -> AcquiredCluster:
        lease = Lease.on(found)
        if self.owns:
            lease.own(outright=True)
        elif self.owns is False:
            lease.keep_running()
        if differences := self._differences(found):
            cause = f"the live cluster of job {found.job.id} is used as it is, with {'; '.join(differences)}"
            warnings.warn(f"{cause}. For a new one, call shutdown() on it first", stacklevel=2)
        return AcquiredCluster(found, lease, is_new=False)

    def _differences(self, found: ClusterStatus) -> list[str]:
        theirs, ours = found.stored_settings() or {}, codec.plain(self.settings)
        # sbatch's options are known only for jobs that daskslurm has submitted.
        submitted = bool(found.submission) or theirs.get("scheduler") == "here"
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


def _warn_of_earlier_cluster() -> None:
    """Warn of a live cluster of this process, since a cell that is run again would pay for two jobs."""
    while _unnamed:
        with suppress(DaskSlurmError):
            if _unnamed[-1].path.exists() and lookup.find((job := _unnamed[-1]).full_id).live:
                cause = f"this process already has a live cluster, job {job.id}, and is starting another"
                fix = f"`daskslurm down {job.id}` stops the first; with name=..., a cell that is run again reuses it"
                warnings.warn(f"{cause}; {fix}", stacklevel=2)
                return
        _unnamed.pop()


@functools.cache
def _note_second_job(job_id: str) -> None:
    _note(f'this process is in job {job_id}, and is queueing another; allocation="current" would use that one\'s nodes')


def _note(note: str) -> None:
    print(f"daskslurm: note: {note}", file=sys.stderr)


def set_in_this_process() -> dict[str, Any]:
    """Return what `dask.config.set` has changed under `daskslurm`, which the job could not see by itself."""
    if not (config := sys.modules.get("dask.config")):
        return {}
    stored = config.collect().get("daskslurm") or {}
    current = config.get("daskslurm", None) or {}
    changed = {name: value for name, value in current.items() if stored.get(name) != value}
    return {other_names.as_keyword(name): value for name, value in changed.items() if name != "presets"}
