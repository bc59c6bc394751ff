"""Copying a batch job's log to standard output as it grows."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from daskslurm import polling
from daskslurm.cli import output
from daskslurm.errors import DaskSlurmError
from daskslurm.rundir import store
from daskslurm.slurm import job


class JobLog:
    def __init__(self, job_id: str, appends: bool) -> None:
        self._job_id = job_id
        self._path: Path | None = None
        self._offset = 0
        self._stale: tuple[int, float] | None = None
        self._pauses, self._next_question = polling.pauses(1, 60), 0.0
        self.locate()
        # The file may hold an earlier job's output, unless this one is so quick that it has already begun.
        if self._path and self._path.is_file() and (before := self._path.stat()).st_mtime < self._submitted:
            self._stale = before.st_size, before.st_mtime
            self._offset = before.st_size if appends else 0

    def locate(self) -> None:
        with suppress(DaskSlurmError):
            found = job.own(self._job_id)
            self._path, self._submitted = Path(found.output.replace("%j", found.id)), found.submitted

    def copy(self) -> None:
        if not self._path and time.monotonic() > self._next_question:
            self._next_question = time.monotonic() + next(self._pauses)
            self.locate()
        if not self._path or self._path.name not in store.listing(self._path.parent) or not self._path.is_file():
            return
        with self._path.open("rb") as file:
            now = os.fstat(file.fileno())
            if (now.st_size, now.st_mtime) == self._stale:
                return
            if now.st_size < self._offset:  # A requeue has begun it anew.
                self._offset = 0
            file.seek(self._offset)
            while chunk := file.read(2**20):
                self._offset += sys.stdout.buffer.write(chunk)
        sys.stdout.flush()

    def finish(self) -> None:
        self._next_question = 0.0
        self.copy()
        if not (self._path and self._path.exists()):
            output.say(f"the job's output is not visible from here: {self._path or 'Slurm does not say where it is'}")
