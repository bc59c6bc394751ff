"""This multiprocessing context gets its processes from our fork server.

The standard one would start a second server, and import Dask again, in the nannies' process. It also leaves
a socket and named semaphores behind when it is killed.
"""

import io
import os
import pickle
import queue
import socket
import uuid
import weakref
from contextlib import suppress
from multiprocessing import connection, context, forkserver, popen_forkserver, process, reduction
from typing import Any

MAX_DESCRIPTORS = 64
FORK, SPAWNED_WORKER_ENDED = b"f", b"e"  # These are the requests to the fork server.
_inherited: list[int] = []


def write_number(descriptor: int, number: int) -> None:
    with suppress(BrokenPipeError):
        forkserver.write_signed(descriptor, number)


def run_child(descriptors: list[int]) -> int:
    """Run a forked worker. Python has seeded `random` again, and Dask's nanny will do so for NumPy."""
    from distributed import Future

    Future._uid = uuid.uuid4().hex  # Otherwise the futures that tasks make on two workers would be equal.
    parent, *_inherited[:] = descriptors
    with open(parent, "rb", closefd=False) as stream:
        child = pickle.load(stream)
    return int(child._bootstrap(parent))


class _Passed:
    """Stands for a descriptor that is passed to the child."""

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
        socket.send_fds(self.server, [FORK], [status, child_end, *self._fds])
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
    _start_method = "spawn"  # Tasks start processes this way, as in any other Dask worker.


class PipeQueue:
    """Carries a few small messages to one reader, which is all that a nanny needs of a queue."""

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
        """Do nothing, as another thread may still be reading. The pipe closes when the queue is dropped."""

    def join_thread(self) -> None:
        """Do nothing, as `put` has written everything by the time it returns."""


class Context:
    Process = _Process
    Queue = PipeQueue
    Pipe = staticmethod(connection.Pipe)

    def __init__(self, server: socket.socket) -> None:
        _Popen.server = server
