"""Prints the VALUE of each named module, as the command and every worker import it.

If there is a file `hold`, it first waits until that is gone.
"""

import importlib
import json
import os
import sys
import time

from distributed import Client


def values(names):
    return [importlib.import_module(name).VALUE for name in names]


with Client() as client:
    give_up = time.monotonic() + 120
    while os.path.exists("hold") and time.monotonic() < give_up:
        time.sleep(0.1)
    by_name = client.run(lambda names, dask_worker: (dask_worker.name, values(names)), sys.argv[1:])
    print("FOUND", json.dumps({"command": values(sys.argv[1:])} | dict(by_name.values())))
