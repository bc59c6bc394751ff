"""glibc's allocator in this process: have it keep freed memory, or give it back."""

import ctypes
import platform
import resource
import threading
import time
from pathlib import Path

from daskslurm.node import sysfs

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -2, -3, -4
_DASKS_TRIM, _NEVER = 2**16, -1
_USUAL_MMAP, _LARGEST_MMAP, _USUAL_MMAP_MAX = 2**17, 2**25, 2**16
_USUAL_PAD, _THREAD_HEAP = 2**17, 2**26  # a thread's arena is a chain of heaps of this size
_HANDLE, _FREE_THAT_TRIMS = 2**11, 96 * 2**10  # above a thread's cache; above 64 KiB and below _USUAL_MMAP
_THREADS_TAKE = 10
_SIGEV_THREAD = 2


class _Event(ctypes.Structure):
    """struct sigevent"""

    _fields_ = (
        *(("argument", ctypes.c_void_p), ("signal", ctypes.c_int), ("notify", ctypes.c_int)),
        *(("function", ctypes.c_void_p), ("rest", ctypes.c_char * 48)),
    )


def _address(function: object) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value  # type: ignore[arg-type]


def is_glibcs() -> bool:
    """Not with another C library, or with an allocator from LD_PRELOAD."""
    if platform.libc_ver()[0] != "glibc":
        return False
    # Not malloc itself, whose address in some builds of Python is a stub's.
    return len({_address(ctypes.CDLL(name).malloc_usable_size) for name in (None, "libc.so.6")}) == 1


def addresses_are_free() -> bool:
    limits = (resource.getrlimit(limit)[0] for limit in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    strict = sysfs.number(Path("/proc/sys/vm/overcommit_memory")) == 2
    return not strict and all(limit == resource.RLIM_INFINITY for limit in limits)


class Heap:
    """`reserve` is how far to extend the heap ahead of need. Only there are blocks above 32 MiB reused."""

    def __init__(self, reserve: int, arenas: int) -> None:
        # PyDLL keeps the GIL. Taking it again after each short call would cost far more than the call.
        self._libc, self._timers = ctypes.PyDLL("libc.so.6"), ctypes.PyDLL("librt.so.1")
        self._libc.malloc.restype = self._libc.realloc.restype = self._libc.sbrk.restype = ctypes.c_void_p
        self._trim = ctypes.CDLL("libc.so.6").malloc_trim
        self._end, self._pad = self._current_end(), _USUAL_PAD
        if addresses_are_free():
            self._end, self._pad = self._end + reserve, _THREAD_HEAP  # or a thread's heap is unmapped once empty
        self._handles = self._block_in_each(arenas)
        self._moving_handles = threading.Lock()
        self._keeping = False
        self._timer = ctypes.c_void_p()
        event = _Event(notify=_SIGEV_THREAD, function=_address(self._trim))
        if self._timers.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._timer)):
            raise OSError("no timer can be made")

    def _block_in_each(self, arenas: int) -> dict[int, int]:
        """A new thread gets an arena of its own until there may be no more, and then the next in turn."""
        blocks, done = [], threading.Event()

        def take(then_wait: float) -> None:
            blocks.append(self._libc.malloc(ctypes.c_size_t(_HANDLE)))
            done.wait(then_wait)

        threads = [threading.Thread(target=take, args=(wait,)) for wait in [_THREADS_TAKE] * arenas + [0] * arenas]
        try:
            for thread in threads:
                thread.start()
        finally:
            done.set()
        for thread in threads:
            thread.join(_THREADS_TAKE)
        return {block // _THREAD_HEAP: block for block in blocks if block}

    def _current_end(self) -> int:
        return int(self._libc.sbrk(ctypes.c_ssize_t(0)))

    def keep(self) -> None:
        libc = self._libc
        if not self._keeping:
            self._keeping = True
            libc.mallopt(_M_TRIM_THRESHOLD, _NEVER)
            libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP)
            libc.mallopt(_M_TOP_PAD, self._pad)
        if (missing := self._end - self._current_end()) > _LARGEST_MMAP:
            libc.mallopt(_M_MMAP_MAX, 0)
            libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t(missing))))  # addresses alone: no page is touched
            libc.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)

    def stop_keeping(self) -> None:
        """As under Dask's nanny. Blocks that are in the heap already stay there, so `give_back` is still needed."""
        if self._keeping:
            self._keeping = False
            self._libc.mallopt(_M_TRIM_THRESHOLD, _DASKS_TRIM)
            self._libc.mallopt(_M_MMAP_THRESHOLD, _USUAL_MMAP)
            self._libc.mallopt(_M_TOP_PAD, _USUAL_PAD)

    def give_back(self) -> None:
        # malloc_trim leaves the top of each thread's arena. Only a large free in that arena trims it.
        with self._moving_handles:
            for heap, block in self._handles.items():
                for size in (_FREE_THAT_TRIMS, _HANDLE):
                    block = self._libc.realloc(ctypes.c_void_p(block), ctypes.c_size_t(size)) or block
                self._handles[heap] = block
        self._trim(ctypes.c_size_t(0))

    def give_back_in(self, seconds: float, then_every: float = 0) -> None:
        """From a thread of glibc's, which needs no GIL. Each call starts the wait anew, and 0 calls it off."""
        times = [part for span in (then_every, seconds) for part in divmod(int(span * 10**9), 10**9)]
        self._timers.timer_settime(self._timer, 0, (ctypes.c_long * 4)(*times), None)
