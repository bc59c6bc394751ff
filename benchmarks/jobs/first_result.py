"""Time a package's SLURMCluster from its constructor, on the login node: PACKAGE JOBS [START_METHOD]."""

import importlib
import json
import os
import sys
import time
from contextlib import suppress

from distributed import Client

WORKERS = 8  # in a job

if __name__ == "__main__":
    SLURMCluster, jobs = importlib.import_module(sys.argv[1]).SLURMCluster, int(sys.argv[2])
    prologue = [f"export DASK_DISTRIBUTED__WORKER__MULTIPROCESSING_METHOD={method}" for method in sys.argv[3:]]
    arguments = {
        "job_extra_directives": ["--exclusive", *json.loads(os.environ["SBATCH_ARGUMENTS"])],
        "job_script_prologue": prologue,
        "scheduler_options": {"host": os.uname().nodename, "dashboard_address": ":0"},
    }
    began = time.monotonic()
    cluster = SLURMCluster(cores=WORKERS, processes=WORKERS, memory="8GB", **arguments)
    with Client(cluster) as client:
        made = time.monotonic()
        cluster.scale(jobs=jobs)
        assert client.submit(sum, [1, 2]).result(600) == 3
        first = time.monotonic()
        client.wait_for_workers(WORKERS * jobs, timeout=600)
        print(json.dumps({"made": made - began, "first": first - began, "all": time.monotonic() - began}))
    with suppress(AssertionError):  # dask-jobqueue 0.9 fails a check of newer Dasks, after it has cancelled its jobs.
        cluster.close()
