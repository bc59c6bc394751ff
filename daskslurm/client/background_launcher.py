"""Starting a launcher in the background, for a cluster in a job that is already held or on this machine."""

import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from daskslurm import codec, text
from daskslurm.errors import DaskSlurmError, Status
from daskslurm.rundir.paths import JobDirectory, RunDirectory
from daskslurm.settings.options import Settings
from daskslurm.slurm import commands, task

_TIMEOUT = commands.CONTROLLER_TIMEOUT + 60


class BackgroundLauncher:
    """A launcher that stops its cluster when this process ends, however that is, unless it has been detached."""

    def __init__(self, settings: Settings, job: JobDirectory | None, command: Sequence[str] = ()) -> None:
        self._socket, far = socket.socketpair()
        with far:
            # It gets a session of its own, where a kernel's interrupt and restart do not reach it.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "daskslurm.cli.background"],
                stdin=far.fileno(),
                stdout=far.fileno(),
                stderr=far.fileno(),
                env=_variables(job),
                start_new_session=True,
            )
        self._reaper = threading.Thread(target=self._process.wait, daemon=True)
        self._reaper.start()
        try:
            request = {"settings": settings, "command": command, "notebook_memory": _notebook_memory(job)}
            self._socket.sendall(f"{codec.dumps(request)}\n".encode())
            self.run = self._read_run()
        except BaseException:
            self._socket.close()
            raise

    def _read_run(self) -> RunDirectory:
        self._socket.settimeout(_TIMEOUT)
        last = f"no answer within {text.duration(_TIMEOUT)}"
        with suppress(OSError), self._socket.makefile(errors="replace") as lines:
            for last in lines:
                if last.startswith('{"run"'):
                    return RunDirectory(Path(json.loads(last)["run"]))
                if last.startswith('{"error"'):
                    raise DaskSlurmError(*json.loads(last)["error"])
        raise DaskSlurmError(f"the launcher did not start: {last.strip()}", "try `daskslurm up` there", Status.DIED)

    @property
    def has_exited(self) -> bool:
        return not self._reaper.is_alive()

    def detach(self) -> None:
        with suppress(OSError), self._socket:
            self._socket.sendall(b"stay\n")

    def end(self, linger: float, timeout: float) -> None:
        self._reaper.join(linger)
        self._process.terminate()
        self._reaper.join(timeout)
        self._socket.close()


def _is_this_job(job: JobDirectory) -> bool:
    return job.id == task.job_id() and task.cluster_name() in ("", job.cluster)


def _variables(job: JobDirectory | None) -> Mapping[str, str]:
    if not job or _is_this_job(job):
        return os.environ
    return task.without_job() | {"SLURM_JOB_ID": job.id, "SLURM_CLUSTER_NAME": job.cluster}


def _notebook_memory(job: JobDirectory | None) -> dict[str, int]:
    """Return this process's memory, by its node. Under salloc it is in the job, and yet on none of its nodes."""
    if job and not _is_this_job(job):
        return {}
    node = os.environ.get("SLURMD_NODENAME") if job else task.local_task().node
    return {node: psutil.Process().memory_info().rss} if node else {}
