"""Errors of background work are never lost, and blocking calls never hold up an exit."""

import asyncio
import threading
import traceback
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from daskslurm.errors import DaskSlurmError, Status

T = TypeVar("T")


class ThreadLimitError(DaskSlurmError):
    """The account has reached its limit of processes."""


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
        self._on_error(error if isinstance(error, DaskSlurmError) else internal_error(error))


def internal_error(error: BaseException) -> DaskSlurmError:
    traceback.print_exception(error)
    return DaskSlurmError(f"a bug in daskslurm: {error!r}", "please report it", Status.DIED)


async def in_thread(call: Callable[[], T]) -> T:
    """Run `call` in a daemon thread. asyncio.to_thread would wait at exit for one that hangs on a mount or a driver."""
    result: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    try:
        threading.Thread(target=set_future_from_call, args=(result, call), daemon=True).start()
    except RuntimeError:
        raise ThreadLimitError("cannot start a thread", "use fewer workers or threads, or raise `ulimit -u`") from None
    return await result


async def in_time(call: Callable[[], T], timeout: float, otherwise: T) -> T:
    """Run `call` in a thread, and return `otherwise` if it times out or no thread can be started."""
    try:
        return await asyncio.wait_for(in_thread(call), timeout)
    except (TimeoutError, ThreadLimitError):
        return otherwise


def set_future_from_call(result: asyncio.Future[T], call: Callable[[], T]) -> None:
    """From another thread, give `result` what `call` returns or raises."""

    def deliver(setter: Callable[[Any], None], value: object) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            result.get_loop().call_soon_threadsafe(lambda: None if result.done() else setter(value))

    try:
        deliver(result.set_result, call())
    except Exception as error:
        deliver(result.set_exception, error)
