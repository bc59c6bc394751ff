"""Dask's processes write a node's log through pipes, so that a stalled or full disk neither stops nor fails them."""

import os
import threading
from pathlib import Path

from daskslurm import text
from daskslurm.errors import DaskSlurmError
from daskslurm.process.writer import Pipe, Writer, write_all
from daskslurm.report import tails
from daskslurm.rundir import log_format, paths

# A task that prints faster than the disk takes it waits. If the disk stalls, it goes on and lines are lost.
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
        self._lock = threading.Lock()
        # It says whether an unfinished last line was a printed one, and is None after a whole line.
        self._unfinished: bool | None = None
        self._output = Pipe(lambda data: self._add(data, printed=True), self._wait_for_room)
        self._errors = Pipe(lambda data: self._add(data, printed=False), self._wait_for_room)
        self.printed, self.logged = self._output.write_end, self._errors.write_end

    def _wait_for_room(self) -> None:
        self._writer.wait_for_room(_STALLED_AFTER)

    def _add(self, data: bytes, printed: bool) -> None:
        if not data:
            return
        mark = log_format.printed_mark() if printed else b""
        with self._lock:
            if self._unfinished is None:
                opening = mark
            elif self._unfinished == printed:
                opening = b""
            else:
                opening = b"\n" + mark
            self._unfinished = None if data.endswith(b"\n") else printed
            marked = opening + data[:-1].replace(b"\n", b"\n" + mark) + data[-1:]
            self._recent = (self._recent + marked)[-tails.MOST_BYTES :]
            if not self._writer.put(lambda: self._write(marked), len(marked)):
                self.overflowed = True

    def _drain(self) -> None:
        self._output.drain()
        self._errors.drain()

    def _write(self, data: bytes) -> None:
        try:
            write_all(self._file, data)
        except OSError:
            self.disk_refused = True

    def note(self, message: str) -> None:
        """Add a line in the format of Dask's own."""
        self._errors.append(log_format.line(message))

    def tail(self) -> tuple[str, ...]:
        self._drain()
        return tails.of_bytes(self._recent)

    async def flushed(self, timeout: float) -> bool:
        self._drain()
        return await self._writer.flushed(timeout)
