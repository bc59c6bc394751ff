"""Seconds to move an array between two workers, idle and while both hold the GIL: [SCHEDULER_FILE]."""

import json
import statistics
import sys
import threading
import time

import numpy as np
from distributed import Client, wait


def hold_gil(is_on, dask_worker):
    """Run Python without a pause in a thread of the worker, as a task would."""

    def spin():
        while dask_worker.is_spinning:
            sum(range(1000))

    dask_worker.is_spinning = is_on
    threading.Thread(target=spin, daemon=True).start()


async def fetch(key, holder, dask_worker):
    from distributed.worker import get_data_from_worker

    began = time.perf_counter()
    reply = await get_data_from_worker(dask_worker.rpc, [key], holder, who=dask_worker.address)
    assert reply["data"][key][-1] == 1
    return time.perf_counter() - began


if __name__ == "__main__":
    client, found = Client(scheduler_file=sys.argv[1]) if sys.argv[1:] else Client(), {}
    client.wait_for_workers(2, timeout=300)
    first, second = client.nthreads()
    for size in (8, 64, 256):
        wait(data := client.submit(np.ones, size * 10**6, "u1", workers=[first]))
        for state in ("idle", "GIL held"):
            client.run(hold_gil, state != "idle")
            times = [client.run(fetch, data.key, first, workers=[second])[second] for _ in range(7)]
            found[f"{size} MB, {state}"] = statistics.median(times)
        client.run(hold_gil, False)
    print("FOUND", json.dumps(found))
    if sys.argv[1:]:
        client.shutdown()
