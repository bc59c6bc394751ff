"""Only one process at a time writes a store."""

import fcntl
import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from daskslurm import polling, text
from daskslurm.errors import DaskSlurmError

_HEARTBEAT_EVERY, _DEAD_AFTER = 2.0, 10.0
_SIZE = 200  # Each heartbeat overwrites the whole of the one before, so it needs no new space.


@contextmanager
def locked(path: Path) -> Iterator[Callable[[], None]]:
    """Hold the lock, and yield a function that raises if another process has taken it since.

    Some shared file systems lock only within a host, so the holder also keeps rewriting the file.
    """
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    stop, taken = threading.Event(), threading.Event()

    def write_heartbeats() -> None:
        while not taken.is_set() and not stop.wait(_HEARTBEAT_EVERY):
            with suppress(OSError):
                if _holder(path).get("host") in (None, socket.gethostname()):
                    _write(descriptor, _heartbeat())
                else:
                    taken.set()

    def check() -> None:
        if taken.is_set():
            raise _in_use(path)

    try:
        _take(path, descriptor)
        _write(descriptor, _heartbeat())
        (thread := threading.Thread(target=write_heartbeats, daemon=True)).start()
        try:
            yield check
        finally:
            stop.set()
            thread.join(_DEAD_AFTER)
            with suppress(OSError):
                if not taken.is_set():
                    _write(descriptor, {})
    finally:
        os.close(descriptor)


def _take(path: Path, descriptor: int) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        kernel_knows = _holder(path).get("host") == socket.gethostname()
    except BlockingIOError:
        raise _in_use(path) from None
    except OSError:  # Lustre may be mounted without locks.
        kernel_knows = False
    if kernel_knows or not (holder := _holder(path)):
        return
    for _ in polling.poll(_DEAD_AFTER, first=0.5, longest=0.5):
        if (now := _holder(path)) != holder:
            if now:
                raise _in_use(path)
            return


def _holder(path: Path) -> dict[str, object]:
    with suppress(ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def _in_use(path: Path) -> DaskSlurmError:
    holder = _holder(path)
    who = text.one_line(f"process {holder.get('pid')} on {holder.get('host')}") if holder else "another process"
    return DaskSlurmError(f"{who} is writing {text.path(path.parent)}", "wait for it to end, or use another store")


def _heartbeat() -> dict[str, object]:
    return {"host": socket.gethostname(), "pid": os.getpid(), "time": time.time()}


def _write(descriptor: int, holder: dict[str, object]) -> None:
    os.pwrite(descriptor, json.dumps(holder).ljust(_SIZE).encode(), 0)
    os.fsync(descriptor)
