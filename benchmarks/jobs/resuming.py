"""Time `resume` beside plain Dask, in turn on one cluster: WORKLOAD REPEATS."""

import json
import os
import resource
import shutil
import statistics
import sys
import time
from pathlib import Path

import dask.array as da
from distributed import Client

from daskslurm import resume
from daskslurm.resume import results
from daskslurm.resume.identity import Describer, hashed
from daskslurm.resume.store import Store

MILLION = 10**6


def simulate(seed):
    time.sleep(0.05)
    return seed


def in_turn(client, repeats, plain, ours):
    times = {plain: [], ours: []}
    for call in [one for turn in range(repeats) for one in ((plain, ours) if turn % 2 else (ours, plain))]:
        began = time.monotonic()
        call()
        times[call].append(time.monotonic() - began)
        shutil.rmtree("store", ignore_errors=True)
        os.sync()  # Otherwise the next call would wait for this one's writes and deletions.
        while client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
            time.sleep(0.2)
    seconds = [statistics.median(times[call]) for call in (plain, ours)]
    return {"seconds of plain Dask": seconds[0], "seconds of resume": seconds[1], "ratio": seconds[1] / seconds[0]}


def sweep(client, repeats):
    seeds = range(10_000)
    return in_turn(
        client,
        repeats,
        lambda: client.gather(client.map(simulate, seeds)),
        lambda: resume.map(simulate, seeds, store="store"),
    )


def array(client, repeats):
    values = da.random.default_rng(0).random((50_000, 10_000), chunks=(400, -1))
    values[:800].to_zarr("store")  # Neither is timed with the imports.
    shutil.rmtree("store")
    return in_turn(client, repeats, lambda: values.to_zarr("store"), lambda: resume.to_zarr(values, "store"))


def million(client, repeats):
    """Start again at 99%. The store is filled directly, since the lab would take half an hour to compute it."""

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    with Store.opened(Path("store").absolute(), "resume.map") as store:
        store.claim(Describer().parts_of(abs), has_results=False, allow_changes=False)
        for first in range(0, 99 * MILLION // 100, 1000):
            numbers = range(first, first + 1000)
            keys = (bytes.fromhex(hashed(Describer().describe((number,)))) for number in numbers)
            store.log([(key, f"({n},)", results.dumps(n)) for key, n in zip(keys, numbers, strict=True)])
    began = time.monotonic()
    assert resume.map(abs, range(MILLION), store="store") == list(range(MILLION))
    found = {"seconds to finish from 99%": time.monotonic() - began, "MiB of the client": peak()}
    found["MiB of the scheduler after 10,000 tasks"] = client.run_on_scheduler(peak)
    resume.map(abs, range(MILLION + 50_000), store="store")
    shutil.rmtree("store")
    return found | {"MiB of the scheduler after 60,000": client.run_on_scheduler(peak)}


if __name__ == "__main__":
    print("FOUND", json.dumps(globals()[sys.argv[1]](Client(), int(sys.argv[2]))))
