"""Array work on data that fills the cluster's memory, or overflows it."""

import time

import dask.array as da
import distributed

# The data, as a share of the workers' limits. Dask begins to spill at 0.6.
SHARES = {"just short of spilling": 0.45, "just under the limit": 0.9, "3 times the memory": 3}
_ROW = 8000


def _counts(dask_scheduler):
    events = [event for _, event in dask_scheduler.get_events("all")]
    changes = [
        event
        for worker in dask_scheduler.workers
        for _, event in dask_scheduler.get_events(worker)
        if event.get("action") == "worker-status-change"
    ]
    metrics = dask_scheduler.cumulative_worker_metrics
    return {
        "deaths": sum(event.get("action") == "remove-worker" for event in events),
        "pauses": sum(event["status"] == "paused" for event in changes),
        "spilled": sum(amount for key, amount in metrics.items() if key[-2:] == ("disk-write", "bytes")),
    }


def _anomalies(total_bytes):
    values = da.random.default_rng(0).random((int(total_bytes) // _ROW, _ROW // 8), chunks=(15 * 10**6 // _ROW, -1))
    distributed.wait(values := values.persist())
    mean = values.mean(axis=0).compute()
    assert abs(da.sqrt(((values - mean) ** 2).mean()).compute() - 12**-0.5) < 0.001


def measure_all(client, cluster_bytes):
    found = {}
    for name, share in SHARES.items():
        before, began = client.run_on_scheduler(_counts), time.perf_counter()
        _anomalies(share * cluster_bytes)
        found[f"{name}, seconds"] = time.perf_counter() - began
        time.sleep(2)  # the workers' figures come with their heartbeats
        found |= {f"{name}, {kind}": count - before[kind] for kind, count in client.run_on_scheduler(_counts).items()}
    return found
