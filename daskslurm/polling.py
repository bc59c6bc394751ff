"""Polling with a back-off and a deadline."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterator


def pauses(first: float = 0.02, longest: float = 1.0) -> Iterator[float]:
    """Yield pauses without end, growing from `first` to `longest`."""
    while True:
        yield first
        first = min(first * 1.3, longest)


def poll(timeout: float = math.inf, first: float = 0.02, longest: float = 1.0) -> Iterator[None]:
    """Yield at once and after each pause, for the last time when `timeout` seconds have passed.

    A loop over it breaks on success, so its `else` clause handles the time-out.
    """
    deadline = time.monotonic() + timeout
    for pause in pauses(first, longest):
        yield
        if (left := deadline - time.monotonic()) <= 0:
            return
        time.sleep(min(pause, left))


async def poll_async(timeout: float = math.inf, first: float = 0.02, longest: float = 1.0) -> AsyncIterator[None]:
    """Do the same as `poll`, by the clock of the running event loop."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + timeout
    for pause in pauses(first, longest):
        yield
        if (left := deadline - loop.time()) <= 0:
            return
        await asyncio.sleep(min(pause, left))
