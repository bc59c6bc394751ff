"""Runs on n1, as on a login node. It starts a cluster on n2, adds a job, gives that job work, and scales it away."""

import json
import os
import time

from distributed import Client, wait

from daskslurm import Cluster


def joined(client):
    """Return the job of each worker that has joined, by its address."""
    workers = client.scheduler_info()["workers"]
    return {address: worker["slurm_job"] for address, worker in workers.items() if "slurm_job" in worker}


with Cluster(nodelist="n2", exclusive=True, mem="2000M", mode="tcp") as cluster, Client(cluster) as client:
    cluster.scale(nodes=2)
    client.wait_for_workers(2, timeout=600)
    ((there, further),) = joined(client).items()
    scattered = client.scatter(list(range(20)), workers=[there])
    results = client.map(lambda _: os.environ["SLURM_JOB_ID"], range(10), workers=[there])
    wait(results, timeout=120)

    cluster.scale(nodes=1)
    while joined(client):
        time.sleep(2)
    kept = {"scattered": client.gather(scattered), "results": client.gather(results)}
    print("FOUND", json.dumps({"first": cluster.job_id, "further": further, **kept}))
