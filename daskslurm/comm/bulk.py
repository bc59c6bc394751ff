"""A large frame is moved by one blocking call in a thread, straight from or into its buffer.

On the event loop it would go a socket buffer at a time, and each piece would wait for the GIL behind the running tasks.
The bytes on the wire are the same, and Tornado still keeps their order and closes the stream.
"""

import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from tornado.ioloop import IOLoop
from tornado.iostream import IOStream

LARGE = 2**22
_threads = threading.BoundedSemaphore(8)  # While all are in use, further frames go through the event loop.
Call = Callable[[socket.socket, Any, int], int]


def _receive(connection: socket.socket, buffer: Any, flags: int) -> int:
    return connection.recv_into(buffer, len(buffer), flags)


class BulkTransfers:
    """Replaces the three methods with which a stream uses its socket."""

    def __init__(self, stream: IOStream) -> None:
        self._stream = stream
        self._transfers: dict[int, Future[int]] = {}  # by the event, READ or WRITE
        vars(stream).update(read_from_fd=self._read, write_to_fd=self._write, close_fd=self._close)

    # Tornado resizes its small buffers, which fails while a traceback holds a view of them. So each view is deleted.

    def _read(self, buffer: Any) -> int | None:
        try:
            if len(buffer) < LARGE and IOLoop.READ not in self._transfers:
                return _receive(self._stream.socket, buffer, socket.MSG_DONTWAIT)
            return self._move(IOLoop.READ, _receive, buffer, socket.MSG_WAITALL)
        except BlockingIOError:
            return None
        finally:
            del buffer

    def _write(self, data: Any) -> int:
        try:
            if len(data) < LARGE and IOLoop.WRITE not in self._transfers:
                return self._stream.socket.send(data, socket.MSG_DONTWAIT)
            return self._move(IOLoop.WRITE, socket.socket.send, data, 0)
        finally:
            del data

    def _move(self, event: int, call: Call, buffer: Any, flags: int) -> int:
        """Start the transfer, and raise BlockingIOError until it is done. Then return its number of bytes."""
        # The thread gets a view of its own, since Tornado releases this one.
        if event not in self._transfers and not self._start(event, call, memoryview(buffer), flags):
            return call(self._stream.socket, buffer, socket.MSG_DONTWAIT)
        if self._transfers[event].done():
            return self._transfers.pop(event).result()
        self._listen()
        raise BlockingIOError

    def _start(self, event: int, call: Call, buffer: Any, flags: int) -> bool:
        transfer: Future[int] = Future()

        def work() -> None:
            with own:
                try:
                    transfer.set_result(call(own, buffer, flags))
                except OSError as error:
                    transfer.set_exception(error)
            _threads.release()
            self._stream.io_loop.add_callback(self._wake, event)

        if not _threads.acquire(blocking=False):
            return False
        try:
            own = self._stream.socket.dup()  # The stream may close its descriptor, whose number is then used again.
            own.setblocking(True)  # This holds for both descriptors, so the loop's calls pass MSG_DONTWAIT.
            threading.Thread(target=work, name="daskslurm-transfer", daemon=True).start()
        except (OSError, RuntimeError):  # The process may have no descriptor or thread to spare.
            _threads.release()
            return False
        self._transfers[event] = transfer
        return True

    def _listen(self) -> None:
        """Have the loop watch for what the stream wants, except the events that a thread is handling."""
        stream = self._stream
        if stream._state is not None:
            busy = sum(event for event, transfer in self._transfers.items() if not transfer.done())
            stream.io_loop.update_handler(stream.fileno(), stream._state & ~busy)

    def _wake(self, event: int) -> None:
        if not self._stream.closed():
            self._listen()
            if event in self._transfers:
                self._stream._handle_events(self._stream.fileno(), event)

    def _close(self) -> None:
        with suppress(OSError):
            if self._transfers:  # This ends their calls.
                self._stream.socket.shutdown(socket.SHUT_RDWR)
        for name in ("read_from_fd", "write_to_fd", "close_fd"):  # A reference cycle would keep the stream's buffers.
            del vars(self._stream)[name]
        self._transfers.clear()
        self._stream.close_fd()
