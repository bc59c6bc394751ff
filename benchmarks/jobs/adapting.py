"""An adaptive cluster at work, on the login node: WORKLOAD LAUNCHER NODES. Prints its figures as JSON."""

import json
import os
import sys
import time
from pathlib import Path

from distributed import Client

WORKERS = 4  # in a job
PAUSES, IDLE_AFTER = (15, 60), 20
CHAIN_SECONDS, TASK_SECONDS = 180, 2


def make(launcher, minutes, least, most):
    arguments = ["--exclusive", *json.loads(os.environ["SBATCH_ARGUMENTS"])]
    shape = {"cores": WORKERS, "processes": WORKERS, "memory": f"{900 * WORKERS}MB", "walltime": f"00:{minutes:02}:00"}
    tuned = launcher.endswith("tuned")
    if launcher.startswith("daskslurm"):
        import daskslurm

        cluster = daskslurm.Cluster(scheduler="here", threads_per_worker=1, job_extra_directives=arguments, **shape)
        cluster.adapt(
            minimum_nodes=least,
            maximum_nodes=most,
            idle_after=IDLE_AFTER if tuned else 3 if "3 s" in launcher else None,
        )
        return cluster
    from dask_jobqueue import SLURMCluster

    lifetime = ["--lifetime=40s", "--lifetime-stagger=4s"] if tuned and minutes == 1 else []
    cluster = SLURMCluster(
        **shape,
        worker_extra_args=["--no-dashboard", *lifetime],
        job_extra_directives=arguments,
        job_script_prologue=["export DASK_DISTRIBUTED__WORKER__MULTIPROCESSING_METHOD=forkserver"],
        scheduler_options={"host": os.uname().nodename, "dashboard": False, "dashboard_address": ":0"},
    )
    options = {"wait_count": IDLE_AFTER, "worker_key": lambda worker: worker.name.rpartition("-")[0]} if tuned else {}
    cluster.adapt(minimum_jobs=least, maximum_jobs=most, **options)
    return cluster


def bursts(client, nodes):
    """Each is 20 seconds of work for the whole cluster."""
    waited = 0
    for pause in (*PAUSES, 0):
        began = time.monotonic()
        client.gather(client.map(time.sleep, [1] * (20 * WORKERS * nodes), pure=False))
        waited += time.monotonic() - began
        time.sleep(pause)
    return {"seconds": waited}


def link(earlier, addend, name):
    time.sleep(TASK_SECONDS)
    with open("finished", "a") as file:
        file.write(f"{name}\n")
    return earlier + addend


def chains(client, nodes):
    """One for each worker. Every link adds a scattered number."""
    Path("finished").write_text("")
    client.wait_for_workers(WORKERS * nodes, timeout=600)
    began, length = time.monotonic(), CHAIN_SECONDS // TASK_SECONDS
    addends = client.scatter(list(range(1, WORKERS * nodes + 1)))
    totals = addends
    for step in range(length):
        totals = client.map(link, totals, addends, [f"{step}-{chain}" for chain in range(len(addends))])
    try:
        found = [total.result(max(1, began + 2.5 * CHAIN_SECONDS - time.monotonic())) for total in totals]
        answer = "right" if found == [(length + 1) * (chain + 1) for chain in range(len(addends))] else "wrong"
    except BaseException as error:  # a cancelled future's is no Exception
        answer = f"none: {type(error).__name__}"
    names = Path("finished").read_text().split()
    return {"answer": answer, "seconds": time.monotonic() - began, "again": len(names) - len(set(names))}


if __name__ == "__main__":
    workload, launcher, nodes = sys.argv[1], sys.argv[2], int(sys.argv[3])
    limits = (15, 0, nodes) if workload == "bursts" else (1, nodes, nodes)
    with make(launcher, *limits) as cluster, Client(cluster) as client:
        print(json.dumps({"bursts": bursts, "chains": chains}[workload](client, nodes)))
