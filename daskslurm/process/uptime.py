"""This event loop's clock stops while the process does not run.

Slurm may suspend a job for hours. On this loop no sleep and no time-out counts that time.
"""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")
_WAKE_EVERY = 0.5
_LONGEST_GAP = 1.5


class UptimeLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self.paused = 0.0  # seconds in all
        self._last = time.monotonic()
        super().__init__()
        self.call_soon(self._wake)

    def _wake(self) -> None:
        self.call_later(_WAKE_EVERY, self._wake)

    def time(self) -> float:
        now = time.monotonic()
        self.paused += max(0, now - self._last - _LONGEST_GAP)
        self._last = now
        return now - self.paused


def run(work: Coroutine[Any, Any, T]) -> T:
    with asyncio.Runner(loop_factory=UptimeLoop) as runner:
        return runner.run(work)


def now() -> float:
    return asyncio.get_running_loop().time()


def paused() -> float:
    """Return the total seconds for which this process has not run."""
    loop = asyncio.get_running_loop()
    loop.time()
    return loop.paused if isinstance(loop, UptimeLoop) else 0.0
