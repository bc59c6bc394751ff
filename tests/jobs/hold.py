"""Keeps tasks running until a file named `release` appears, then checks their results."""

import json
import os
import time

from distributed import Client


def square(number, directory):
    while not os.path.exists(f"{directory}/release"):
        time.sleep(0.05)
    return number**2


with Client() as client:
    futures = client.map(square, range(40), directory=os.getcwd())
    pids = dict(client.run(lambda dask_worker: (dask_worker.name, os.getpid())).values())
    print("FOUND", json.dumps(pids | {"scheduler": client.run_on_scheduler(os.getpid), "command": os.getpid()}))
    print("holding")
    print("the sum is", client.submit(sum, futures).result())
