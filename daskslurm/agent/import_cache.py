"""Agents pass the import cache on. The first node's also checks it, and fills it with what that node imports."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from daskslurm import text
from daskslurm.imports import hook
from daskslurm.process.background import ThreadLimitError, in_thread, in_time
from daskslurm.process.child import Child
from daskslurm.report import job_log

_CHECK_TIMEOUT = 20.0
_QUERY_TIMEOUT = 1.0
_FIRST_FILL, _RAREST_FILL = 30.0, 600.0
# At a stop, all of the job's nodes wait for this.
_FILL_TIMEOUT, _WRITE_TIMEOUT = 2.0, 2.0


def pass_on(wanted: bool) -> None:
    if wanted and hook.current:
        hook.current.pass_on()
    else:
        os.environ.pop(hook.VARIABLE, None)  # It may be left from a job that has submitted this one.


class CacheUpdater:
    def __init__(self, own: hook.Hook) -> None:
        self._hook = own
        self._filler: asyncio.Task[Child | None] | None = None
        self._journal_filled = 0
        self._finishing = False

    async def check(self) -> dict[str, str]:
        """Return the fingerprints of the unchanged directories. Without them, each node checks each file itself."""
        if problem := self._hook.cache.problem:
            job_log.say(f"warning: the import cache {text.path(self._hook.path)} {problem}, so it is not used")
        return await in_time(self._check, _CHECK_TIMEOUT, {})

    def _check(self) -> dict[str, str]:
        from daskslurm.imports import check

        try:
            return check.fingerprints(self._hook)
        except RuntimeError:  # No thread could be started.
            return {}

    @property
    def has_journal(self) -> bool:
        return bool(self._hook.journal)

    async def keep_journal(self, spill: str) -> None:
        with suppress(OSError):  # The agent reports a full disk itself.
            await in_thread(lambda: self._hook.keep_journal(os.path.join(spill, "imports")))

    async def keep_filling(self) -> None:
        from daskslurm.imports import pruning

        await in_time(lambda: pruning.prune(self._hook.path), _QUERY_TIMEOUT, None)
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
            async with asyncio.timeout(_FILL_TIMEOUT):
                while filler := await self._fill():
                    await asyncio.wait([filler.exited])
        if filler := self._running():
            filler.signal(signal.SIGTERM)
            await asyncio.wait([filler.exited], timeout=_WRITE_TIMEOUT)
            filler.signal(signal.SIGKILL)

    def _running(self) -> Child | None:
        filler = self._filler.result() if self._filler and self._filler.done() else None
        return filler if filler and not filler.exited.done() else None

    async def _fill(self) -> Child | None:
        """Return the process that fills the cache, and start it if there is anything to add."""
        if not self._filler or (self._filler.done() and not self._running()):
            before = self._filler and self._filler.result()
            if before and before.exited.result():  # It has failed, and has printed why.
                return None
            self._filler = asyncio.create_task(self._start_filler())
        return await asyncio.shield(self._filler)

    async def _start_filler(self) -> Child | None:
        path = self._hook.path
        journal = self._hook.journal
        with suppress(OSError, ThreadLimitError):
            if journal and (size := await in_thread(lambda: os.path.getsize(journal))) > self._journal_filled:
                self._journal_filled = size
                argv = [sys.executable, "-P", "-B", "-Wignore", "-m", "daskslurm.imports.fill", path, journal]
                environ = {name: value for name, value in os.environ.items() if name != hook.VARIABLE}
                filler = await Child.start(argv, env=environ, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
                with suppress(OSError):  # When memory runs out, the kernel should kill it first.
                    Path(f"/proc/{filler.pid}/oom_score_adj").write_text("1000")
                return filler
        return None
