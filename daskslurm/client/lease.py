"""A process's ownership of a cluster. All of its `Cluster` objects for that cluster share one."""

import os
import socket
import sys
import weakref
from contextlib import suppress
from dataclasses import dataclass

from daskslurm.client.background_launcher import BackgroundLauncher
from daskslurm.errors import DaskSlurmError
from daskslurm.jobs import control, lookup, waiting
from daskslurm.jobs.status import ClusterStatus
from daskslurm.rundir.paths import JobDirectory, RunDirectory
from daskslurm.rundir.records import Outcome
from daskslurm.slurm import job as slurm_job

_RELEASE_TIMEOUT = 30.0
_leases: "weakref.WeakValueDictionary[JobDirectory, Lease]" = weakref.WeakValueDictionary()


class Lease:
    """An owner's lease ends when it is dropped, and when Python exits. The cluster then ends with its last holder."""

    def __init__(self, current: ClusterStatus, launcher: BackgroundLauncher | None = None) -> None:
        self.job = current.job
        self.launcher = launcher
        # A job that was submitted for its cluster ends with it. Any other may go on to hold another.
        self.is_submitted = not launcher and bool(current.submission)
        self.only_run = None if self.is_submitted else current.run
        self._finalizer: weakref.finalize[..., Lease] | None = None
        _leases[current.job] = self

    @classmethod
    def on(cls, current: ClusterStatus) -> "Lease":
        held = _leases.get(current.job)
        return held if held and (held.is_submitted or held.only_run == current.run) else cls(current)

    @property
    def owned(self) -> bool:
        return bool(self._finalizer and self._finalizer.alive)

    def own(self, outright: bool = False) -> None:
        """Make this process the owner. With `outright`, the cluster ends with the lease even if others hold it."""
        if self._finalizer and outright:
            self._finalizer.detach()
        if not self.owned:
            owned = _Owned(self.job, self.is_submitted, self.only_run, self.launcher, os.getpid())
            self._finalizer = weakref.finalize(self, owned.release, outright)

    def keep_running(self) -> None:
        if self._finalizer:
            self._finalizer.detach()
        if self.launcher:
            self.launcher.detach()

    def release(self) -> None:
        self.own()
        assert self._finalizer
        self._finalizer()


@dataclass(frozen=True)
class _Owned:
    """What a lease ends. It does not refer to the lease, so that the lease can be collected."""

    job: JobDirectory
    ends_job: bool
    only_run: RunDirectory | None
    launcher: BackgroundLauncher | None
    pid: int

    def release(self, outright: bool) -> None:
        if os.getpid() != self.pid:  # This is a forked copy of the owner.
            return
        job, launcher = self.job, self.launcher
        if not outright and self._is_left_to_others():
            if launcher:
                launcher.detach()
            note = f"another process has used the cluster of job {job.id} too, so it goes on"
            print(f"daskslurm: note: {note}; `daskslurm down {job.id}` stops it now", file=sys.stderr)
        elif launcher:
            stopped = False
            with suppress(DaskSlurmError):
                stopped = not launcher.has_exited and self._stop()
            launcher.end(_RELEASE_TIMEOUT if stopped else 0, _RELEASE_TIMEOUT)
        elif not self.ends_job:
            self._stop()
        else:
            with suppress(DaskSlurmError):  # Whatever did not stop is cancelled below.
                self._stop()
                if not (left := waiting.until_released(job.full_id, _RELEASE_TIMEOUT)) or not left.holds_nodes:
                    return
            slurm_job.cancel(job.full_id)

    def _is_left_to_others(self) -> bool:
        with suppress(DaskSlurmError):
            run = self.only_run or lookup.find(self.job.full_id).run
            return bool(run and not run.read(Outcome) and (answer := control.release(run)) and not answer.stopping)
        return False

    def _stop(self) -> bool:
        current = lookup.find(self.job.full_id)
        if current.live and self.only_run in (None, current.run):
            waiting.stop(current, f"stopped by a Cluster object on {socket.gethostname()}")
            return True
        return False
