"""An agent's part in the import cache. The first node's also checks it, and fills it with what that node imports."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from daskslurm import text
from daskslurm.imports import hook
from daskslurm.process.background import NoThread, in_thread, in_time
from daskslurm.process.child import Child
from daskslurm.report import job_log

_CHECK_DEADLINE, _LOOK_DEADLINE = 20.0, 1.0
_FIRST_FILL, _RAREST_FILL = 30.0, 600.0
# At a stop, all of the job's nodes wait for this.
_LEARN_DEADLINE, _WRITE_DEADLINE = 2.0, 2.0


def pass_on(wanted: bool) -> None:
    if wanted and hook.current:
        hook.current.pass_on()
    else:
        os.environ.pop(hook.VARIABLE, None)  # that of a job which has submitted this one


class Upkeep:
    def __init__(self, own: hook.Hook) -> None:
        self._hook = own
        self._filler: asyncio.Task[Child | None] | None = None
        self._journal_filled = 0
        self._finishing = False

    async def check(self) -> dict[str, str]:
        """Without the seals, each node looks at each file by itself."""
        if problem := self._hook.cache.problem:
            job_log.say(f"warning: the import cache {text.path(self._hook.path)} {problem}, so it is not used")
        return await in_time(self._check, _CHECK_DEADLINE, {})

    def _check(self) -> dict[str, str]:
        from daskslurm.imports import check

        try:
            return check.seals(self._hook)
        except RuntimeError:  # no more threads
            return {}

    @property
    def has_journal(self) -> bool:
        return bool(self._hook.journal)

    async def keep_journal(self, spill: str) -> None:
        with suppress(OSError):  # a full disk, which the agent reports
            await in_thread(lambda: self._hook.keep_journal(os.path.join(spill, "imports")))

    async def keep_filling(self) -> None:
        from daskslurm.imports import pruning

        await in_time(lambda: pruning.prune(self._hook.path), _LOOK_DEADLINE, None)
        pause = _FIRST_FILL
        while True:
            await asyncio.sleep(pause)
            if self._finishing:
                return
            if filler := await self._fill():
                await asyncio.wait([filler.exited])
            pause = min(2 * pause, _RAREST_FILL)

    async def finish(self) -> None:
        self._finishing = True
        with suppress(TimeoutError):
            async with asyncio.timeout(_LEARN_DEADLINE):
                while filler := await self._fill():
                    await asyncio.wait([filler.exited])
        if filler := self._running():
            filler.signal(signal.SIGTERM)
            await asyncio.wait([filler.exited], timeout=_WRITE_DEADLINE)
            filler.signal(signal.SIGKILL)

    def _running(self) -> Child | None:
        filler = self._filler.result() if self._filler and self._filler.done() else None
        return filler if filler and not filler.exited.done() else None

    async def _fill(self) -> Child | None:
        """The filler that is at work, if there is anything to add."""
        if not self._filler or (self._filler.done() and not self._running()):
            before = self._filler and self._filler.result()
            if before and before.exited.result():  # it has said why
                return None
            self._filler = asyncio.create_task(self._start_filler())
        return await asyncio.shield(self._filler)

    async def _start_filler(self) -> Child | None:
        path, journal = self._hook.path, self._hook.journal
        with suppress(OSError, NoThread):
            if journal and (size := await in_thread(lambda: os.path.getsize(journal))) > self._journal_filled:
                self._journal_filled = size
                argv = [sys.executable, "-P", "-B", "-Wignore", "-m", "daskslurm.imports.fill", path, journal]
                environ = {name: value for name, value in os.environ.items() if name != hook.VARIABLE}
                filler = await Child.start(argv, env=environ, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
                with suppress(OSError):  # short of memory, the kernel should take it first
                    Path(f"/proc/{filler.pid}/oom_score_adj").write_text("1000")
                return filler
        return None
