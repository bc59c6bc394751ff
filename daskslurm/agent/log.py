"""A node's own log. Dask's processes write to a pipe, so that a stalled or full disk neither stops nor fails them."""

import os
import time
from pathlib import Path

from daskslurm import text
from daskslurm.errors import DaskSlurmError
from daskslurm.process.writer import Pipe, Writer, write_all
from daskslurm.report import tails
from daskslurm.rundir import paths

# A task that prints faster than the disk takes it waits. It goes on, and lines are lost, if the disk stands still.
_STALLED_AFTER = 5.0


class NodeLog:
    def __init__(self, path: Path) -> None:
        try:
            self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        except OSError as error:
            fix = f"free some space, or set {paths.HOME_VARIABLE} to a directory that all nodes can write"
            raise DaskSlurmError(f"cannot write {text.path(path)}: {error.strerror}", fix) from None
        self.disk_refused = self.overflowed = False
        self._writer = Writer()
        self._recent = b""
        self._pipe = Pipe(self._add, lambda: self._writer.wait_for_room(_STALLED_AFTER))
        self.descriptor = self._pipe.write_end

    def _add(self, data: bytes) -> None:
        self._recent = (self._recent + data)[-tails.MOST_BYTES :]
        if not self._writer.put(lambda: self._write(data), len(data)):
            self.overflowed = True

    def _write(self, data: bytes) -> None:
        try:
            write_all(self._file, data)
        except OSError:
            self.disk_refused = True

    def note(self, message: str) -> None:
        """In the format of Dask's lines beside it."""
        self._pipe.append(line(message))

    def tail(self) -> tuple[str, ...]:
        self._pipe.drain()
        return tails.of_bytes(self._recent)

    async def flushed(self, deadline: float) -> bool:
        self._pipe.drain()
        return await self._writer.flushed(deadline)


def line(message: str) -> bytes:
    now = time.time()
    stamp = f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(now))},{int(now % 1 * 1000):03}"
    return f"{stamp} - daskslurm - INFO - {message}\n".encode(errors="replace")
