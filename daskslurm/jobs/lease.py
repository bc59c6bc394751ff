"""A process's hold on a cluster. All of its `Cluster` objects for that cluster share one."""

import os
import weakref
from contextlib import suppress

from daskslurm.errors import DaskSlurmError
from daskslurm.jobs import lookup, waiting
from daskslurm.jobs.in_place import BackgroundLauncher
from daskslurm.jobs.lookup import JobStatus
from daskslurm.rundir.paths import JobDirectory, RunDirectory
from daskslurm.slurm import job as slurm_job

_RELEASE_DEADLINE = 30.0
_leases: "weakref.WeakValueDictionary[JobDirectory, Lease]" = weakref.WeakValueDictionary()


class Lease:
    """An owner's lease ends the cluster when it is dropped, and when Python exits."""

    def __init__(self, now: JobStatus, launcher: BackgroundLauncher | None = None) -> None:
        self.job = now.job
        self.launcher = launcher
        # A job that was submitted for its cluster ends with it. Any other may go on to hold another.
        self.is_submitted = not launcher and bool(now.submission)
        self.only_run = None if self.is_submitted else now.run
        self._finalizer: weakref.finalize[..., Lease] | None = None
        _leases[now.job] = self

    @classmethod
    def on(cls, now: JobStatus) -> "Lease":
        held = _leases.get(now.job)
        return held if held and (held.is_submitted or held.only_run == now.run) else cls(now)

    @property
    def owned(self) -> bool:
        return bool(self._finalizer and self._finalizer.alive)

    def own(self) -> None:
        if not self.owned:
            arguments = self.job, self.is_submitted, self.only_run, self.launcher, os.getpid()
            self._finalizer = weakref.finalize(self, _release, *arguments)

    def disown(self) -> None:
        if self._finalizer:
            self._finalizer.detach()
        if self.launcher:
            self.launcher.let_go()

    def release(self) -> None:
        self.own()
        assert self._finalizer
        self._finalizer()


def _release(
    job: JobDirectory, whole_job: bool, run: RunDirectory | None, launcher: BackgroundLauncher | None, owner: int
) -> None:
    if os.getpid() != owner:  # a forked copy of this process
        return
    if launcher:
        stopped = False
        with suppress(DaskSlurmError):
            stopped = not launcher.has_exited and _stop(job, run)
        launcher.end(_RELEASE_DEADLINE if stopped else 0, _RELEASE_DEADLINE)
    elif not whole_job:
        _stop(job, run)
    else:
        with suppress(DaskSlurmError):  # whatever did not stop is cancelled below
            _stop(job, None)
            if not (left := waiting.until_released(job.full_id, _RELEASE_DEADLINE)) or not left.holds_nodes:
                return
        slurm_job.cancel(job.full_id)


def _stop(job: JobDirectory, run: RunDirectory | None) -> bool:
    now = lookup.find(job.full_id)
    if now.live and run in (None, now.run):
        waiting.stop(now)
        return True
    return False
