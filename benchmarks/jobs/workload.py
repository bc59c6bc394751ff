"""What every launcher runs: workload.py LAUNCHER NODES WORKERS_PER_NODE INTERFACE [EXTRA]

EXTRA is memory, merge, computations, many tasks or pressure.
The variables THREADS and MEMORY (MB) give each worker's size.
"""

import json
import os
import sys
import time

from distributed import Client

launcher, nodes, per_node, interface, *extras = sys.argv[1:]
count = int(nodes) * int(per_node)
threads, memory = int(os.environ.get("THREADS", 1)), int(os.environ.get("MEMORY", 900))
network = {} if interface == "default" else {"interface": interface}


def use_pandas():
    import pandas

    return int(pandas.Series([1, 2, 3]).sum())


def node_memory():
    import psutil

    ours = [process for process in psutil.process_iter(["uids"]) if process.info["uids"].real == os.getuid()]
    return sum(process.memory_full_info().pss for process in ours)


def work(client):
    client.wait_for_workers(count, timeout=600)
    assert list(client.run(use_pandas).values()) == [6] * count
    result = {"pandas": time.time()}
    # The scheduler's record, so that a client's own start does not count here.
    result["registered"] = max(when for when, event in client.get_events("all") if event.get("action") == "add-worker")
    if "memory" in extras:
        hosts = client.run(lambda: os.uname().nodename)
        last = max(hosts, key=hosts.get)
        result["memory"] = client.run(node_memory, workers=[last])[last]
    if "merge" in extras:
        import merge

        started = time.perf_counter()
        assert merge.merge(merge.ROWS) == (merge.ROWS, merge.ROWS)
        result["merge"] = time.perf_counter() - started
    if "computations" in extras:
        import computations

        result["work"] = computations.time_all(client)
    if "many tasks" in extras:
        import many_tasks

        result["work"] = many_tasks.measure(client, 200_000)
    if "pressure" in extras:
        import pressure

        result["work"] = pressure.measure_all(client, count * memory * 10**6)
    with open("result.draft", "w") as file:
        json.dump(result | {"ended": time.time()}, file)
    os.rename("result.draft", "result.json")


def main():
    if launcher == "SLURMRunner":
        from dask_jobqueue.slurm import SLURMRunner

        scheduler = {"dashboard": False, "port": 0, "dashboard_address": ":0", **network}
        worker = {"nthreads": threads, "memory_limit": f"{memory}MB", "dashboard": False, **network}
        with SLURMRunner(scheduler_options=scheduler, worker_options=worker) as runner, Client(runner) as client:
            work(client)
    elif launcher == "SLURMCluster":
        from dask_jobqueue import SLURMCluster

        cluster = SLURMCluster(
            cores=int(per_node),
            processes=int(per_node),
            memory=f"{memory * int(per_node)}MB",
            worker_extra_args=["--no-dashboard"],  # no interface: its scheduler, on the login node, must reach them
            job_extra_directives=["--exclusive", *json.loads(os.environ["SBATCH_ARGUMENTS"])],
            scheduler_options={"host": os.uname().nodename, "dashboard": False, "dashboard_address": ":0"},
        )
        cluster.scale(jobs=int(nodes))
        with cluster, Client(cluster) as client:
            work(client)
    elif launcher == "script":
        client = Client(scheduler_file="scheduler.json")
        work(client)
        client.shutdown()
    else:
        with Client() as client:
            work(client)


if __name__ == "__main__":
    main()
