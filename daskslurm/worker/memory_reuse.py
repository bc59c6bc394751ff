"""A worker reuses the memory that it frees, since fresh pages cost array work about as much as its arithmetic."""

import ctypes
import logging
import platform
import resource
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import distributed

from daskslurm.node import sysfs

logger = logging.getLogger("distributed.worker")

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_AS_UNDER_NANNY = {_M_TRIM_THRESHOLD: 2**16, _M_TOP_PAD: 2**17, _M_MMAP_THRESHOLD: 2**17}
_NEVER, _LARGEST_PAD, _LARGEST_MMAP_THRESHOLD = -1, 2**30, 2**25
_DASKS_TARGET, _BELOW_DASK = 0.6, 0.9
# A block in the heap counts in full even where it is never written, as most of an array of zeros may be. So the heap
# grows only by the share of the limit that lies between Dask's pause, at 0.8, and its nanny's kill, at 0.95.
_MOST_GROWTH = 0.15
_MOST_TIME_TRIMMING = 0.1
_STALL = 0.6  # Dask reads a worker's memory at least twice a second, unless a task holds the GIL.
_STALLED_TRIM_EVERY = 5.0  # A task cannot allocate during a trim, and nothing can cancel one while the GIL is held.
_SIGEV_THREAD = 2


@dataclass(frozen=True)
class ReuseOptions:
    share: int  # This share of the node's memory applies if the worker has no limit.
    has_one_arena: bool  # It is true if the plan has set MALLOC_ARENA_MAX.
    memory_is_low: Connection  # It is readable while the node is low on memory.


class _Event(ctypes.Structure):
    """Mirrors `struct sigevent`."""

    _fields_ = (
        ("argument", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("rest", ctypes.c_char * 48),
    )


class MemoryReuse:
    """Raises glibc's thresholds while the worker has room, and trims the heap before Dask reads its memory if not."""

    def __init__(self, worker: distributed.Worker, options: ReuseOptions) -> None:
        self._memory_is_low = options.memory_is_low
        # PyDLL keeps the GIL. Taking it again after each short call would cost far more than the call.
        self._libc, self._librt = ctypes.PyDLL("libc.so.6"), ctypes.PyDLL("librt.so.1")
        self._malloc_trim = ctypes.CDLL("libc.so.6").malloc_trim
        manager = worker.memory_manager
        limit = manager.memory_limit or options.share
        fractions = (manager.memory_target_fraction, manager.memory_spill_fraction, manager.memory_pause_fraction)
        self._ceiling = limit * min([_DASKS_TARGET, *filter(None, fractions)]) * _BELOW_DASK
        self._dask_pauses_at = limit * (manager.memory_pause_fraction or 1)
        self._measure = worker.monitor.get_process_memory
        self._grows_until = self._measure() + limit * _MOST_GROWTH
        # The padding keeps a thread's empty heaps mapped, and gives the main arena room for blocks above 32 MiB.
        pad = min(int(limit * _MOST_GROWTH), _LARGEST_PAD)
        self._for_reuse = {_M_TRIM_THRESHOLD: _NEVER, _M_TOP_PAD: pad, _M_MMAP_THRESHOLD: _LARGEST_MMAP_THRESHOLD}
        self._next_trim = 0.0
        self._timer = ctypes.c_void_p()
        event = _Event(notify=_SIGEV_THREAD, function=ctypes.cast(self._malloc_trim, ctypes.c_void_p))
        self._set_thresholds(_AS_UNDER_NANNY)
        if _address_space_is_limited():  # A trim returns pages, but not their addresses.
            logger.info("Freed memory is not kept, as the address space is limited")
        elif self._librt.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._timer)):
            logger.warning("Freed memory is not kept, as the process cannot have another timer")
        else:
            worker.monitor.get_process_memory = self._memory_for_dask  # type: ignore[method-assign]
            self._memory_for_dask()

    def _memory_for_dask(self) -> int:
        """Return the figure by which Dask spills and pauses, which must not count freed memory."""
        ceiling = 0 if self._memory_is_low.poll() else self._ceiling
        memory = self._measure()
        # With the nanny's thresholds, free blocks of the heap are still reused, and the rest are mapped afresh.
        self._set_thresholds(_AS_UNDER_NANNY if memory > min(ceiling, self._grows_until) else self._for_reuse)
        if memory > ceiling and (time.monotonic() > self._next_trim or memory > self._dask_pauses_at):
            self.trim()
            memory = self._measure()
        self._restart_stall_timer()
        return memory

    def _set_thresholds(self, thresholds: dict[int, int]) -> None:
        for parameter, value in thresholds.items():
            self._libc.mallopt(parameter, value)

    def trim(self) -> None:
        began = time.thread_time()
        self._malloc_trim(ctypes.c_size_t(0))
        self._next_trim = time.monotonic() + (time.thread_time() - began) / _MOST_TIME_TRIMMING

    def _restart_stall_timer(self) -> None:
        """The timer trims on a thread of glibc's, which needs no GIL."""
        interval, delay = (divmod(int(seconds * 10**9), 10**9) for seconds in (_STALLED_TRIM_EVERY, _STALL))
        self._librt.timer_settime(self._timer, 0, (ctypes.c_long * 4)(*interval, *delay), None)


def uses_glibc_malloc() -> bool:
    """Return whether the allocator is glibc's, and not another C library's or one from LD_PRELOAD."""
    if platform.libc_ver()[0] != "glibc":
        return False
    # malloc itself is not compared, since some builds of Python give the address of a stub for it.
    functions = (ctypes.CDLL(name).malloc_usable_size for name in (None, "libc.so.6"))
    return len({ctypes.cast(function, ctypes.c_void_p).value for function in functions}) == 1


def _address_space_is_limited() -> bool:
    limits = (resource.getrlimit(limit)[0] for limit in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    is_strict = sysfs.number(Path("/proc/sys/vm/overcommit_memory")) == 2
    return is_strict or any(limit != resource.RLIM_INFINITY for limit in limits)
