"""The user's command."""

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
from daskslurm.head import handlers
from daskslurm.process import uptime
from daskslurm.process.background import in_thread, in_time
from daskslurm.process.child import Child

# Short enough to leave time for the clean-up before Slurm's KILL, at sites that wait only 10 s.
_TERM_DEADLINE = 5.0
_LEFTOVER_DEADLINE = 0.5
_LOOK_DEADLINE = 1.0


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
    """Libraries and other shared files count once, with the largest process."""
    held = []
    with suppress(psutil.Error):
        top = psutil.Process(pid)
        for process in (top, *top.children(recursive=True)):
            with suppress(psutil.Error):
                held.append(process.memory_info())
    largest = max(held, key=lambda one: one.rss, default=None)
    return sum(one.rss - (0 if one is largest else one.shared) for one in held)


class Command:
    def __init__(self, guard: Callable[[int], None]) -> None:
        self._guard = guard
        self._starting: asyncio.Task[Child] | None = None
        self._stopped = False

    async def run(self, argv: Sequence[str], environ: dict[str, str]) -> int:
        if self._stopped:
            return -signal.SIGTERM
        # It names its own group before it runs, so that there is no moment at which our death would leave it behind.
        self._starting = asyncio.create_task(
            Child.start(argv, env=environ, preexec_fn=lambda: self._guard(os.getpid()))
        )
        try:
            child = await self._starting
        except OSError as error:
            self._guard(0)
            cause = f"the command {argv[0]!r} cannot be executed: {error.strerror}"
            status = Status.NOT_FOUND if isinstance(error, FileNotFoundError) else Status.NOT_EXECUTABLE
            raise DaskSlurmError(cause, "check its first line, which must name an interpreter", status) from None
        with suppress(OSError):  # short of memory, the kernel should spare the agent, which can say why
            Path(f"/proc/{child.pid}/oom_score_adj").write_text("300")
        return await asyncio.shield(child.exited)

    @property
    def _child(self) -> Child | None:
        starting = self._starting
        return starting.result() if starting and starting.done() and not starting.exception() else None

    async def memory(self) -> int:
        """What its processes hold now, or once it has ended, the most that one of them held."""
        if not (child := self._child):
            return 0
        if child.exited.done():
            return child.peak_memory
        return await in_time(lambda: _memory_under(child.pid), _LOOK_DEADLINE, 0)

    async def pass_on(self, number: int) -> None:
        if not (child := self._child) or child.exited.done():
            return
        for process in await in_thread(lambda: handlers.find(child.pid, number)):
            with suppress(psutil.Error):
                process.send_signal(number)

    async def stop(self) -> bool:
        """End it and whatever it left running. Returns whether it ignored SIGTERM."""
        self._stopped = True
        if not self._starting:
            return False
        await asyncio.wait([self._starting], timeout=_TERM_DEADLINE)
        if not self._starting.done() or self._starting.exception():
            return False
        child = self._starting.result()
        cut_short = not child.exited.done()
        give_up = uptime.now() + (_TERM_DEADLINE if cut_short else _LEFTOVER_DEADLINE)
        alive = child.signal_group(signal.SIGTERM)
        # The whole group: a shell dies at once, while the program under it is still saving its work.
        while alive and uptime.now() < give_up:
            await asyncio.sleep(0.02)
            alive = child.signal_group(0)
        child.signal_group(signal.SIGKILL)
        await asyncio.wait([child.exited], timeout=1)
        self._guard(0)
        return alive and cut_short
