"""How a run ends: the first ending stands, and failures that arrive just after it are weighed with it."""

import asyncio
import time
from collections.abc import Awaitable
from dataclasses import replace

from daskslurm.errors import Status
from daskslurm.rundir.records import Failure
from daskslurm.supervise import report

# Long enough for nodes that fail alike, and for the cause behind a consequence, to be heard.
_SETTLE = 0.3


class Verdict:
    def __init__(self) -> None:
        self.failures: list[Failure] = []
        self._ending: tuple[int, str] | None = None
        self._reached = asyncio.Event()
        self._closed = False
        self._explaining: asyncio.Task[None] | None = None

    @property
    def reached(self) -> bool:
        return self._reached.is_set()

    def end(self, status: int, reason: str) -> None:
        """An ending that is nobody's failure. It explains whatever fails after it, but a success explains no more."""
        explains = all(failure.consequence and status != Status.OK for failure in self.failures)
        if not self._closed and not self._ending and explains:
            self._ending, self.failures = (int(status), reason), []
            self._reached.set()

    def hold(self, explanation: Awaitable[tuple[int, str] | None]) -> None:
        """A signal came, and it takes a moment to learn why. What it does meanwhile must not take its place."""
        was_open = not self._ending and all(failure.consequence for failure in self.failures)

        async def explain() -> None:
            if (ending := await explanation) and was_open and not self._closed:
                self._ending, self.failures = ending, []
                self._reached.set()

        self._explaining = asyncio.create_task(explain())

    def fail(self, failure: Failure) -> None:
        if not self._closed and not self._ending:
            self.failures.append(replace(failure, time=time.time()))  # one clock for all nodes
            self._reached.set()

    async def wait(self) -> tuple[int, str]:
        await self._reached.wait()
        if self.failures:
            await asyncio.sleep(_SETTLE)
        if self._explaining:
            await self._explaining
        self._closed = True
        if self._ending:
            return self._ending
        root = report.rank(self.failures)[0].first
        return root.status, root.cause
