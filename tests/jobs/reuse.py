"""Prints what one worker does with the memory that it frees, in MiB. An argument names another trial."""

import ctypes
import json
import mmap
import os
import resource
import sys
import threading
import time

import numpy as np
import psutil
from distributed import Client, get_worker

MIB = 2**20


def resident():
    return psutil.Process().memory_info().rss // MIB


def churn(blocks, size):
    before = resident()
    arrays = [np.ones(size * MIB, np.uint8) for _ in range(blocks)]
    del arrays
    return resident() - before


def churn_together():
    """Each of four threads fills two of its arena's heaps."""
    barrier = vars(get_worker()).setdefault("barrier", threading.Barrier(4, timeout=30))
    barrier.wait()
    churn(6, 20)
    barrier.wait()
    return resident()


def faults():
    churn(50, 2)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    churn(50, 2)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


def kept_of_large():
    churn(1, 20)  # A trimmed heap gets its padding back when a smaller block extends it.
    return churn(1, 128)


def falls_to(level, seconds=10):
    give_up = time.monotonic() + seconds
    while resident() > level and time.monotonic() < give_up:
        time.sleep(0.05)
    return resident() <= level


def busy_after(blocks, level, seconds=10):
    churn(blocks, 20)
    return falls_to(level, seconds)


def sparse(size):
    before, grid = resident(), np.zeros(size * MIB, np.uint8)
    grid[0] = 1
    return resident() - before


def unwritten_then_written(make, size):
    """Under stock Dask the 900 MiB that stay unwritten take nothing. Each block takes the place of a freed one."""
    held = []
    for _ in range(900):
        churn(1, 1)
        held.append(make(MIB, np.uint8))
        time.sleep(0.001)
    written = np.ones((size - low) * MIB, np.uint8)
    time.sleep(1)
    return written.size // MIB + low, os.getpid()


def holding_the_gil(blocks):
    """The event loop cannot look meanwhile."""
    libc = ctypes.PyDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    sys.setswitchinterval(100)
    taken = [ctypes.c_void_p(libc.malloc(20 * MIB)) for _ in range(blocks)]
    for block in taken:
        libc.memset(block, 1, 20 * MIB)
    for block in taken:
        libc.free(block)
    libc.sleep(6)  # If the first trim came before the blocks were freed, the next follows 5 s later.
    held = resident()
    sys.setswitchinterval(0.005)
    return held


with Client() as client:

    def run(function, *arguments):
        return client.submit(function, *arguments, pure=False).result()

    def idle_falls_to(level):
        give_up = time.monotonic() + 10
        while max(client.run(resident).values()) > level and time.monotonic() < give_up:
            time.sleep(0.1)
        return time.monotonic() < give_up

    low = run(resident) + 100
    # A worker trims its heap if it is idle or stalled for a moment, as it may be on a busy machine. So each
    # measure of what it keeps is the best of three.
    if sys.argv[1:] == ["crowd"]:
        found = {"with room": all(run(busy_after, 20, low, 1) for _ in range(3))}
        waiting = client.submit(busy_after, 20, low)
        crowd = mmap.mmap(-1, 2100 * MIB, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE)
        found["crowded"] = waiting.result()
    elif sys.argv[1:] == ["unwritten"]:
        first = run(os.getpid)
        trials = [(np.zeros, 1550), (np.empty, 1550), (np.zeros, 1900)]
        results = [run(unwritten_then_written, make, size) for make, size in trials]
        found = {"written": [size for size, _ in results], "same worker": [pid == first for _, pid in results]}
    elif sys.argv[1:] == ["threads"]:
        rounds = (client.gather([client.submit(churn_together, pure=False) for _ in range(4)]) for _ in range(3))
        found = {"kept": max(map(min, rounds)) - low}
        found["idle"] = idle_falls_to(low - 50 + 4 * 64)  # The top of each thread's arena stays.
    else:
        found = {"kept of large": max(run(kept_of_large) for _ in range(3))}
        found["faults"] = min(run(faults) for _ in range(3))
        found["idle"] = idle_falls_to(low)
        found["near the limit"] = run(busy_after, (1180 - run(resident)) // 20, 1100)  # Dask acts from 1,229
        found["sparse"] = run(sparse, 800) < 100
        found["without the GIL"] = run(holding_the_gil, 20) < low
    workers = client.run(lambda dask_worker: dask_worker.batched_stream.interval)
    scheduler = client.run_on_scheduler(
        lambda dask_scheduler: [one.interval for one in dask_scheduler.stream_comms.values()]
    )
    print("FOUND", json.dumps(found | {"intervals": [*workers.values(), *scheduler]}))
