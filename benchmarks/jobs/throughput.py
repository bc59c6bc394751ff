"""Bytes per second between two workers, and small tasks per second."""

import json
import statistics
import time

from distributed import Client, wait

SIZE, TASKS = 100_000_000, 3000


def block():
    import numpy

    return numpy.ones(SIZE, dtype="u1")


def timed(start):
    began = time.perf_counter()
    wait(start())
    return time.perf_counter() - began


with Client() as client:
    first, second = client.nthreads()
    transfers = []
    for _ in range(15):
        wait(data := client.submit(block, workers=[first], pure=False))
        transfers.append(timed(lambda data=data: client.submit(len, data, workers=[second])))
    batches = [timed(lambda: client.map(abs, range(TASKS), pure=False)) for _ in range(3)]
    print(
        "FOUND", json.dumps({"bytes": SIZE / statistics.median(transfers), "tasks": TASKS / statistics.median(batches)})
    )
