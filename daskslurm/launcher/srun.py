"""The srun that holds the agents, and what it says. With --local, the one agent takes its place."""

import asyncio
import os
import select
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from daskslurm.process import uptime
from daskslurm.process.child import Child
from daskslurm.process.writer import STALL_TIMEOUT, Pipe
from daskslurm.report import job_log
from daskslurm.slurm import commands, step
from daskslurm.slurm.step import TaskEnd

_PREFIX = b"srun: "
_WAIT_WHEN_STOPPED = 2.0


class Srun:
    def __init__(self, on_tasks_ended: Callable[[list[str], TaskEnd], None], relays_output: bool) -> None:
        self.last_said = ""
        self.last_relayed = ""
        self.folds_lines = False  # while every node may be saying the same of a Python that does not start
        self.found_no_controller = False
        self.muted = False  # Once the outcome is known, srun's remarks would only follow the cause.
        self.child: Child
        self._on_tasks_ended = on_tasks_ended
        self._loop = asyncio.get_running_loop()
        self._unfinished = b""
        self._seen: set[bytes] = set()
        self._relays_output = relays_output
        self._wait_left = STALL_TIMEOUT
        self._errors = Pipe(self._relay, job_log.wait_for_room)

    async def start(self, argv: Sequence[str], environ: dict[str, str]) -> None:
        # It gets its own session, since it would answer Ctrl-C with a status line, or with SIGKILL. It holds the
        # pipe's other end too, so that our death is no broken pipe to it, which would kill every task.
        self.child = await Child.start(
            argv, env=environ, stderr=self._errors.write_end, pass_fds=[self._errors.read_end]
        )
        os.close(self._errors.write_end)

    async def read_pending(self) -> None:
        """Handle what srun has written so far."""
        self._errors.drain()
        await asyncio.sleep(0)

    def hurry(self) -> None:
        """Shorten the wait for srun's output, as after a stop signal."""
        self._wait_left = min(self._wait_left, _WAIT_WHEN_STOPPED)

    async def written(self) -> bool:
        """Wait while a stalled file system or a slow reader holds its output up, and return whether it did."""
        began, waited = uptime.now(), False
        while not self.child.exited.done() and self._is_held_up() and uptime.now() < began + self._wait_left:
            waited = True
            await asyncio.wait([self.child.exited], timeout=0.2)
        self._wait_left -= uptime.now() - began
        return waited

    async def end(self, linger: float) -> None:
        """End srun, which after a lost node waits for ever, once it has written the command's output."""
        exited = self.child.exited
        await asyncio.wait([exited], timeout=linger)
        while await self.written():
            await asyncio.wait([exited], timeout=linger)
        for number in (signal.SIGTERM, signal.SIGKILL):
            self.child.signal(number)
            await asyncio.wait([exited], timeout=2)
        await self.read_pending()

    def _is_held_up(self) -> bool:
        if job_log.writer.busy or (self._relays_output and not select.select([], [1], [], 0)[1]):
            return True
        with suppress(OSError):
            threads = Path(f"/proc/{self.child.pid}/task").iterdir()
            return any((thread / "stat").read_bytes().rpartition(b") ")[2].startswith(b"D") for thread in threads)
        return False

    def _relay(self, chunk: bytes) -> None:
        """Pass the step's standard error on at once, but for srun's lines about ended tasks, which we explain."""
        pending, self._unfinished = self._unfinished + chunk, b""
        kept = []
        for line in pending.splitlines(keepends=True):
            if chunk and line.startswith(_PREFIX) and not line.endswith(b"\n"):
                self._unfinished = line
            elif not (line.startswith(_PREFIX) and self._parse_line(line.decode(errors="replace").strip())):
                kept.append(line)
        job_log.write_bytes(b"".join([line for line in kept if not self.folds_lines or self._is_new(line)]))

    def _is_new(self, line: bytes) -> bool:
        if line in self._seen:
            return False
        self._seen.add(line)
        if line.strip() and not line.startswith(_PREFIX):
            self.last_relayed = line.decode(errors="replace").strip()
        return True

    def _parse_line(self, line: str) -> bool:
        """Take note of one of srun's lines, and return whether the user can do without it."""
        if step.NEEDLESS_REMARK in line:
            return True
        if ended := step.ended_tasks(line):
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._on_tasks_ended, *ended)
            return True
        self.found_no_controller |= commands.is_unreachable_error(line)
        self.last_said = line.removeprefix(_PREFIX.decode())
        return self.muted
