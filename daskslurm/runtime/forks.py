"""A multiprocessing context whose processes come from our fork server.

The standard one would start a second server, and import Dask again, in the nannies' process. It also leaves
a socket and named semaphores behind when it is killed.
"""

import io
import os
import pickle
import queue
import socket
import weakref
from contextlib import suppress
from multiprocessing import connection, context, forkserver, popen_forkserver, process, reduction
from typing import Any

MOST_DESCRIPTORS = 64
_inherited: list[int] = []


def write_number(descriptor: int, number: int) -> None:
    with suppress(BrokenPipeError):
        forkserver.write_signed(descriptor, number)


def run_child(descriptors: list[int]) -> int:
    parent, *_inherited[:] = descriptors
    with open(parent, "rb", closefd=False) as stream:
        child = pickle.load(stream)
    return int(child._bootstrap(parent))


class _Passed:
    """A descriptor on its way to the child."""

    def __init__(self, index: int) -> None:
        self._index = index

    def detach(self) -> int:
        return _inherited[self._index]


class _Popen(popen_forkserver.Popen):
    DupFd = _Passed  # type: ignore[assignment]
    server: socket.socket
    _fds: list[int]

    def _launch(self, child: process.BaseProcess) -> None:
        pickled = io.BytesIO()
        context.set_spawning_popen(self)
        try:
            reduction.dump(child, pickled)
        finally:
            context.set_spawning_popen(None)
        self.sentinel, status = os.pipe()
        child_end, self._alive = os.pipe()
        # Dask never closes a process that has ended, and only drops it.
        self._close = weakref.finalize(self, _close_all, self.sentinel, self._alive)
        socket.send_fds(self.server, [b"f"], [status, child_end, *self._fds])
        os.close(status)
        os.close(child_end)
        with open(self._alive, "wb", closefd=False) as stream:
            stream.write(pickled.getbuffer())
        self.pid = forkserver.read_signed(self.sentinel)

    def close(self) -> None:
        self._close()


def _close_all(*descriptors: int) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


class _Process(process.BaseProcess):
    _Popen = staticmethod(_Popen)
    _start_method = "spawn"  # for processes that tasks start, as in any other Dask worker


class PipeQueue:
    """As much of a queue as a nanny needs: a few small messages, to one reader."""

    def __init__(self) -> None:
        self._reader, self._writer = connection.Pipe(duplex=False)

    def put(self, item: object) -> None:
        try:
            self._writer.send(item)
        except (pickle.PicklingError, TypeError, AttributeError):
            if not isinstance(item, dict) or "exception" not in item:
                raise
            self._writer.send(item | {"exception": RuntimeError(repr(item["exception"]))})

    def get(self) -> Any:
        return self._reader.recv()

    def get_nowait(self) -> Any:
        if not self._reader.poll():
            raise queue.Empty
        return self.get()

    def close(self) -> None:
        """Another thread may still be reading; the pipe closes when the queue is dropped."""

    def join_thread(self) -> None:
        """`put` has written everything by the time it returns."""


class Context:
    Process = _Process
    Queue = PipeQueue
    Pipe = staticmethod(connection.Pipe)

    def __init__(self, server: socket.socket) -> None:
        _Popen.server = server
