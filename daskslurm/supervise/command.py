"""The user's command."""

import asyncio
import os
import shutil
import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from daskslurm.errors import DaskSlurmError, Status
from daskslurm.link import Link
from daskslurm.supervise.script import Script

_HEAD_START = Path(__file__).parents[1] / "runtime/head_start.py"
# Short enough to leave time for the clean-up before Slurm's KILL, at sites that wait only 10 s.
_TERM_DEADLINE = 5.0
_LEFTOVER_DEADLINE = 0.5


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


class Command:
    def __init__(self, guard: Callable[[int], None]) -> None:
        self.began = False
        self._guard = guard
        self._spawned = asyncio.Event()
        self._process: asyncio.subprocess.Process | None = None
        self._waiting: Link | None = None
        self._early_environ: dict[str, str] = {}

    async def prepare(self, argv: Sequence[str], script: Script, environ: dict[str, str]) -> None:
        """Have Python make the script's first imports now, while the cluster starts."""
        ours, theirs = socket.socketpair()
        self._waiting, self._early_environ = await Link.over(ours), environ
        self._waiting.send("opening", source=script.opening)
        with theirs:
            python, rest = argv[: script.position], argv[script.position :]
            await self._spawn([*python, str(_HEAD_START), str(theirs.fileno()), *rest], environ, [theirs.fileno()])

    async def run(self, argv: Sequence[str], environ: dict[str, str]) -> None:
        self.began = True
        if self._waiting:
            self._waiting.send("run", environ=dict(environ.items() - self._early_environ.items()))
        else:
            await self._spawn(argv, environ, [])
        assert self._process is not None
        self._guard(self._process.pid)

    async def ended(self) -> int:
        await self._spawned.wait()
        assert self._process is not None
        return await self._process.wait()

    async def _spawn(self, argv: Sequence[str], environ: dict[str, str], passed: list[int]) -> None:
        try:
            process = await asyncio.create_subprocess_exec(*argv, env=environ, start_new_session=True, pass_fds=passed)
        except OSError as error:
            cause = f"the command {argv[0]!r} cannot be executed: {error.strerror}"
            status = Status.NOT_FOUND if isinstance(error, FileNotFoundError) else Status.NOT_EXECUTABLE
            raise DaskSlurmError(cause, "check its first line, which must name an interpreter", status) from None
        self._process = process
        self._spawned.set()
        with suppress(OSError):  # short of memory, the kernel should spare the agent, which can say why
            Path(f"/proc/{process.pid}/oom_score_adj").write_text("300")

    async def stop(self) -> bool:
        """End it and whatever it left running. Returns whether it ignored TERM."""
        if not (process := self._process):
            return False
        cut_short = process.returncode is None
        give_up = time.monotonic() + (_TERM_DEADLINE if cut_short else _LEFTOVER_DEADLINE)
        alive = self._signal(process.pid, signal.SIGTERM)
        # The whole group: a shell dies at once, while the program under it is still saving its work.
        while alive and time.monotonic() < give_up:
            await asyncio.sleep(0.02)
            alive = self._signal(process.pid, 0)
        ignored = alive and cut_short
        self._signal(process.pid, signal.SIGKILL)
        with suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), 1)
        self._guard(0)
        return ignored

    @staticmethod
    def _signal(group: int, number: int) -> bool:
        """Returns whether the group still has a member."""
        try:
            os.killpg(group, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True
