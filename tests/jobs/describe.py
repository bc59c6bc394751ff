"""Prints what the scheduler, each worker and this command find. Arguments: config keys and $VARIABLES."""

import json
import os
import resource
import socket
import stat
import sys

import dask
from distributed import Client


def process(names):
    asked = {name: os.environ.get(name[1:]) if name[0] == "$" else dask.config.get(name, None) for name in names}
    return asked | {"host": socket.gethostname(), "pid": os.getpid(), "parent": os.getppid()}


def worker(names, dask_worker):
    spill = os.path.dirname(os.path.dirname(dask_worker.local_directory))
    return process(names) | {
        "name": dask_worker.name,
        "address": dask_worker.address,
        "nanny": dask_worker.nanny,
        "threads": dask_worker.state.nthreads,
        "memory": dask_worker.memory_manager.memory_limit,
        "resources": dask_worker.state.total_resources,
        "cpus": sorted(os.sched_getaffinity(0)),
        "spill": spill,
        "spill_mode": stat.S_IMODE(os.stat(spill).st_mode),
        "limits": [resource.getrlimit(limit) for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK)],
        "store": type(dask_worker.data).__name__,
        "device_limit": getattr(getattr(dask_worker.data, "device_buffer", None), "n", None),
        "pandas_loaded": "pandas" in sys.modules,
    }


def scheduler(names, dask_scheduler):
    return process(names) | {"worker_ttl": dask_scheduler.worker_ttl}


with Client() as client:
    names = sys.argv[1:]
    workers = {one["name"]: one for one in client.run(worker, names).values()}
    found = {"workers": workers, "scheduler": client.run_on_scheduler(scheduler, names), "command": process(names)}
    print("FOUND", json.dumps(found))
