"""The head's progress record, for those who wait on a login node."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from daskslurm.errors import DaskSlurmError
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import Progress
from daskslurm.supervise.tasks import in_thread

_PAUSE = 0.25  # a few writes a second, however many nodes there are


class Bulletin:
    def __init__(self, run: RunDirectory, current: Callable[[], Progress]) -> None:
        self._run = run
        self._current = current
        self._due = asyncio.Event()
        self._writing = asyncio.Lock()

    def moved(self) -> None:
        self._due.set()

    async def post(self) -> None:
        async with self._writing:
            self._due.clear()
            with suppress(DaskSlurmError):  # a full disk is reported at the end
                await in_thread(partial(self._run.write, self._current()))  # a slow mount must not stop heartbeats

    async def keep_posting(self) -> None:
        while True:
            await self.post()
            await asyncio.sleep(_PAUSE)
            await self._due.wait()
