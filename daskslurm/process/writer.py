"""Writes happen in a thread, so that a stalled file system or a full pipe stops no heartbeat."""

import asyncio
import os
import select
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from daskslurm.process.background import set_future_from_call

T = TypeVar("T")
# A job that has ended waits this long for a stalled file system to take its last records and lines.
STALL_TIMEOUT = 300.0
_ROOM = 32 * 2**20


class Writer:
    """Makes calls in the order given, and holds at most `room` bytes for them."""

    def __init__(self, room: int = _ROOM) -> None:
        self._room = room
        self._held = 0
        self._queue: deque[tuple[Callable[[], object], int]] = deque()
        self._changed = threading.Condition()
        self._moved_at = 0.0
        self._thread: threading.Thread | None = None

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    def put(self, call: Callable[[], object], size: int = 0) -> bool:
        """Queue a call without waiting, and return whether there was room."""
        with self._changed:
            if size and self._held + size > self._room:
                return False
            if not self._queue:
                self._moved_at = time.monotonic()
            self._queue.append((call, size))
            self._held += size
            if not self._thread:
                self._thread = threading.Thread(target=self._work, daemon=True)
                self._thread.start()
            self._changed.notify_all()
        return True

    async def run(self, call: Callable[[], T]) -> T:
        """Queue a call and wait for its result, with no time-out."""
        result: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self.put(lambda: set_future_from_call(result, call))
        return await result

    async def flushed(self, timeout: float) -> bool:
        """Return whether all calls queued so far finish within the time-out."""
        try:
            return await asyncio.wait_for(self.run(lambda: True), timeout)
        except TimeoutError:
            return False

    def flush(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._queue, timeout)

    def wait_for_room(self, timeout: float) -> None:
        """Wait until the queue is half empty, unless one write takes longer than `timeout`."""
        with self._changed:
            while self._held > self._room // 2 and time.monotonic() - self._moved_at < timeout:
                self._changed.wait(0.5)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                call, size = self._queue[0]
            try:
                call()
            except Exception:
                traceback.print_exc()
            with self._changed:
                self._queue.popleft()
                self._held -= size
                self._moved_at = time.monotonic()
                self._changed.notify_all()


class Pipe:
    """A thread empties this pipe into `consume`, which must not block. It gets b"" at the end."""

    def __init__(self, consume: Callable[[bytes], None], wait_for_room: Callable[[], None]) -> None:
        self.read_end, self.write_end = os.pipe()
        os.set_blocking(self.read_end, False)
        self._consume = consume
        self._wait_for_room = wait_for_room
        self._lock = threading.Lock()
        self._ended = False
        threading.Thread(target=self._work, daemon=True).start()

    def drain(self) -> None:
        """Take what has been written so far, without waiting."""
        with self._lock, suppress(BlockingIOError):
            chunk = os.read(self.read_end, 2**20)
            self._ended = not chunk
            self._consume(chunk)

    def append(self, data: bytes) -> None:
        """Give `consume` this too, after what has been written so far."""
        self.drain()
        with self._lock:
            self._consume(data)

    def _work(self) -> None:
        readable = select.poll()
        readable.register(self.read_end, select.POLLIN)
        while not self._ended:
            self._wait_for_room()
            readable.poll()
            self.drain()


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]
