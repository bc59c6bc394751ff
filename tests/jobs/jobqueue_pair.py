"""Start one job with a package's SLURMCluster, and print what Slurm and Dask got: PACKAGE ARGUMENTS_AS_JSON."""

import importlib
import json
import multiprocessing
import os
import re
import subprocess
import sys
from contextlib import suppress

from distributed import Client

FIELDS = "JobName Account Partition TimeLimit NumCPUs NumTasks CPUs/Task TRES MinMemoryNode MinMemoryCPU TresPerNode"
FIELDS += " Comment Nice OverSubscribe WorkDir"


def describe(dask_worker):
    cpus = os.environ["SLURM_CPUS_ON_NODE"]
    return {
        "name": dask_worker.name,
        "threads": dask_worker.state.nthreads,
        "limit": dask_worker.memory_manager.memory_limit,
        # Each of our workers also has its group's resource.
        "resources": {name: amount for name, amount in dask_worker.state.total_resources.items() if name != "default"},
        "may have children": not multiprocessing.current_process().daemon,
        "preloaded": getattr(dask_worker, "preloaded", None),
        "variable": os.environ.get("FROM_PROLOGUE"),
        "library threads": [os.environ.get(f"{name}_NUM_THREADS", cpus) for name in ("OMP", "MKL", "OPENBLAS")],
        "spills to its own": "/own-" in dask_worker.local_directory,
        "gpus": os.environ.get("CUDA_VISIBLE_DEVICES", "").count(","),
        "lifetime": dask_worker.lifetime if dask_worker.lifetime_restart else None,
    }


if __name__ == "__main__":
    package, arguments = importlib.import_module(sys.argv[1]), json.loads(sys.argv[2])
    workers = arguments.pop("expected_workers")
    cluster = package.SLURMCluster(**arguments)
    with Client(cluster) as client:
        cluster.scale(jobs=1)
        client.wait_for_workers(workers, timeout=90)
        (job,) = cluster.workers.values()
        shown = subprocess.run(["scontrol", "show", "job", job.job_id], capture_output=True, text=True).stdout
        fields = dict(re.findall(r"(\S+?)=(\S*)", shown.replace(f"-{job.job_id}.", "-ID.").replace("ReqTRES", "TRES")))
        wanted = FIELDS.split() + ["StdOut", "StdErr"] * ("log_directory" in arguments)
        found = {
            "request": {name: fields.get(name) for name in wanted},
            "header": cluster.job_header,
            "workers": sorted(client.run(describe).values(), key=str),
            "own module": client.submit(lambda: __import__("scaled").__name__).result(),
        }
    with suppress(AssertionError):  # dask-jobqueue 0.9 fails a check of newer Dasks, after it has cancelled its jobs.
        cluster.close()
    print("FOUND", json.dumps(found))
