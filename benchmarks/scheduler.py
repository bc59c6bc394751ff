"""What the scheduler can do: many small tasks, and workers that join."""

import asyncio
import gc
import logging
import time

import distributed
from distributed.versions import get_versions

from benchmarks import computing
from daskslurm.scheduler import tuning
from daskslurm.scheduler.scheduler import Scheduler

SIZES = (500, 1000, 2000)


def small_tasks(site, repeats):
    return computing.in_turn(site, repeats, ("daskslurm", computing.STOCK), "many tasks", threads=1, memory=4000)


class _Comm:
    async def write(self, message):
        assert message["status"] == "OK"


async def _join(scheduler, count):
    """Return the CPU seconds for simulated workers to register with a real scheduler."""
    scheduler.handle_worker = lambda comm, address: asyncio.sleep(0)
    metrics = {"bandwidth": {"total": 1, "workers": {}, "types": {}}, "digests_total_since_heartbeat": {}}
    metrics |= {"managed_bytes": 0, "spilled_bytes": {"memory": 0, "disk": 0}, "memory": 0}
    same = {"status": "running", "nthreads": 1, "resources": {}, "memory_limit": 2**30, "services": {}, "nanny": ""}
    same |= {"metrics": metrics, "local_directory": "", "extra": {}, "stimulus_id": "", "resolve_address": False}
    versions = get_versions()
    began = time.thread_time()
    for number in range(count):
        own = {"address": f"tcp://127.0.0.1:{number + 1}", "name": number, "server_id": str(number), "now": time.time()}
        await scheduler.add_worker(_Comm(), versions=versions, **own, **same)
    return time.thread_time() - began


async def _joining():
    options = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    stock = [await _join(distributed.Scheduler(**options), size) for size in SIZES]
    rows = []
    for size, seconds in zip(SIZES, stock, strict=True):
        compare, thresholds = distributed.versions.error_message, gc.get_threshold()
        tuning.apply(scheduler := Scheduler(print, (), 60, **options))
        rows.append([size, await _join(scheduler, size), seconds])
        distributed.versions.error_message = compare
        gc.set_threshold(*thresholds)
    return rows


def joining():
    logging.getLogger("distributed").setLevel(logging.WARNING)
    return asyncio.run(_joining())
