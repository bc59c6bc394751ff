"""Checking, running, signalling and stopping the user's command."""

import asyncio
import os
import re
import shutil
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from daskslurm.errors import DaskSlurmError, Status
from daskslurm.head import signal_handlers
from daskslurm.head.early_command import EarlyCommand
from daskslurm.polling import poll_async
from daskslurm.process.background import in_thread, in_time
from daskslurm.process.child import Child

# This leaves time for the clean-up before Slurm's KILL, at sites that wait only 10 s.
_TERM_TIMEOUT = 5.0
_LEFTOVER_TIMEOUT = 0.5
_LOOK_TIMEOUT = 1.0


def check(argv: Sequence[str], search_path: str | None) -> None:
    name = argv[0]
    if shutil.which(name, path=search_path):
        return
    if os.path.exists(name):
        fix = f"run it as `python {name}`" if name.endswith(".py") else f"`chmod +x` it, and run it as ./{name}"
        status = Status.NOT_EXECUTABLE if "/" in name else Status.NOT_FOUND
        raise DaskSlurmError(f"the command {name!r} cannot be executed", fix, status)
    fix = "check its spelling, and activate its environment before daskslurm starts"
    raise DaskSlurmError(f"the command {name!r} was not found", fix, Status.NOT_FOUND)


def warnings(argv: Sequence[str]) -> list[str]:
    program = os.path.basename(argv[0]) if argv else ""
    if program != "srun" or re.search(r" (-n ?|--ntasks[= ])1 ", " ".join(argv)):
        return []
    return ["srun may start several copies of the command, each with a client of its own; for one, leave srun out"]


def _memory_under(pid: int) -> int:
    """Return the memory of a process and its descendants. Shared files count once, with the largest process."""
    held = []
    with suppress(psutil.Error):
        top = psutil.Process(pid)
        for process in (top, *top.children(recursive=True)):
            with suppress(psutil.Error):
                held.append(process.memory_info())
    largest = max(held, key=lambda one: one.rss, default=None)
    return sum(one.rss - (0 if one is largest else one.shared) for one in held)


class Command:
    def __init__(self, set_command_group: Callable[[int], None]) -> None:
        self._set_command_group = set_command_group
        self._starting: asyncio.Task[Child] | None = None
        self._early: EarlyCommand | None = None
        self._stopped = False

    async def start_early(self, argv: Sequence[str], environ: dict[str, str], statements: str) -> None:
        """Let the command import its first libraries. If the cluster is ready sooner, it starts in the usual way."""
        early = await EarlyCommand.start(argv, environ, statements)
        self._discard_early()
        self._early = early
        if self._starting or self._stopped:
            self._discard_early()

    def _discard_early(self) -> None:
        if early := self._early:
            self._early = None
            early.discard()

    async def _start(self, argv: Sequence[str], environ: dict[str, str]) -> Child:
        # Its group is named before it runs, so that there is no moment at which our death would leave it behind.
        if (early := self._early) and early.can_serve(environ):
            self._early = None
            self._set_command_group(early.child.pid)
            early.release(environ)
            return early.child
        self._discard_early()
        return await Child.start(argv, env=environ, preexec_fn=lambda: self._set_command_group(os.getpid()))

    async def run(self, argv: Sequence[str], environ: dict[str, str]) -> int:
        if self._stopped:
            return -signal.SIGTERM
        self._starting = asyncio.create_task(self._start(argv, environ))
        try:
            child = await self._starting
        except OSError as error:
            self._set_command_group(0)
            cause = f"the command {argv[0]!r} cannot be executed: {error.strerror}"
            status = Status.NOT_FOUND if isinstance(error, FileNotFoundError) else Status.NOT_EXECUTABLE
            raise DaskSlurmError(cause, "check its first line, which must name an interpreter", status) from None
        with suppress(OSError):  # Short of memory, the kernel should spare the agent, which can say why.
            Path(f"/proc/{child.pid}/oom_score_adj").write_text("300")
        return await asyncio.shield(child.exited)

    @property
    def _child(self) -> Child | None:
        starting = self._starting
        return starting.result() if starting and starting.done() and not starting.exception() else None

    async def memory(self) -> int:
        """Return what its processes hold now, or once it has ended, the most that one of them held."""
        if not (child := self._child):
            return 0
        if child.exited.done():
            return child.peak_memory
        return await in_time(lambda: _memory_under(child.pid), _LOOK_TIMEOUT, 0)

    async def pass_on(self, number: int) -> None:
        if not (child := self._child) or child.exited.done():
            return
        for process in await in_thread(lambda: signal_handlers.find(child.pid, number)):
            with suppress(psutil.Error):
                process.send_signal(number)

    async def stop(self) -> bool:
        """End the command and whatever it left running. Return whether it ignored SIGTERM."""
        self._stopped = True
        self._discard_early()
        if not self._starting:
            return False
        await asyncio.wait([self._starting], timeout=_TERM_TIMEOUT)
        if not self._starting.done() or self._starting.exception():
            return False
        child = self._starting.result()
        cut_short = not child.exited.done()
        child.signal_group(signal.SIGTERM)
        # Wait for the whole group: a shell dies at once, while the program under it is still saving its work.
        async for _ in poll_async(_TERM_TIMEOUT if cut_short else _LEFTOVER_TIMEOUT, longest=0.02):
            if not (alive := child.signal_group(0)):
                break
        child.signal_group(signal.SIGKILL)
        await asyncio.wait([child.exited], timeout=1)
        self._set_command_group(0)
        return alive and cut_short
