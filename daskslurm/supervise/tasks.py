"""Background work whose errors are never lost, and blocking calls that never hold up an exit."""

import asyncio
import threading
import traceback
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from daskslurm.errors import DaskSlurmError, Status

T = TypeVar("T")


class Background:
    def __init__(self, on_error: Callable[[DaskSlurmError], None]) -> None:
        self._on_error = on_error
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if task.cancelled() or not (error := task.exception()):
            return
        if not isinstance(error, DaskSlurmError):
            traceback.print_exception(error)
            error = DaskSlurmError(f"a bug in daskslurm: {error!r}", "please report it", Status.DIED)
        self._on_error(error)


async def in_thread(call: Callable[[], T]) -> T:
    """Like asyncio.to_thread, which at exit would wait for a call that hangs on a mount or a driver."""
    loop = asyncio.get_running_loop()
    result: asyncio.Future[T] = loop.create_future()

    def settle(setter: Callable[[Any], None], value: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(lambda: None if result.done() else setter(value))

    def work() -> None:
        try:
            settle(result.set_result, call())
        except Exception as error:
            settle(result.set_exception, error)

    threading.Thread(target=work, daemon=True).start()
    return await result
