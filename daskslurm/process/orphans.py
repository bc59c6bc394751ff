"""The programs that tasks start end with their worker.

The fork server adopts every process whose parent has died. One that a live worker has left running in the
background must go on, so each process carries its worker's id. That is kept in the limit on file locks, which Linux
ignores and every descendant inherits. A variable would be lost to a program that is given an environment of its own.
"""

import ctypes
import time
from collections.abc import Container
from contextlib import suppress

import psutil

from daskslurm import polling

_PR_SET_CHILD_SUBREAPER = 36
_TERM_TIMEOUT, _KILL_TIMEOUT = 0.5, 1.5


def adopt() -> None:
    """Make this process the parent of each of its descendants whose own parent dies."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def mark_descendants() -> None:
    """Let the programs that this process starts show that they are its own."""
    with suppress(psutil.Error, OSError, ValueError):  # The hard limit is lower. They then end with any worker.
        own = psutil.Process()
        own.rlimit(psutil.RLIMIT_LOCKS, (own.pid, own.rlimit(psutil.RLIMIT_LOCKS)[1]))


def end(forked: Container[int]) -> None:
    """End the adopted processes that no live worker has started. `forked` holds this process's own children."""
    kill_at = time.monotonic() + _TERM_TIMEOUT
    terminated: set[psutil.Process] = set()
    for _ in polling.poll(_KILL_TIMEOUT, longest=0.02):
        if not (left := _abandoned(forked)):
            return
        for process in left:
            with suppress(psutil.Error):
                if time.monotonic() > kill_at:
                    process.kill()
                elif process not in terminated:
                    process.terminate()
        terminated.update(left)


def _abandoned(forked: Container[int]) -> list[psutil.Process]:
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.pid not in forked and child.status() != psutil.STATUS_ZOMBIE and not _has_live_worker(child):
                found += [child, *child.children(recursive=True)]
    return found


def _has_live_worker(process: psutil.Process) -> bool:
    try:
        return psutil.Process(process.rlimit(psutil.RLIMIT_LOCKS)[0]).status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, OSError, ValueError):
        return False
