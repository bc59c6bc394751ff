"""A client that takes a while to connect, or to connect again, has not lost its cluster."""

import os
import subprocess
import sys

import pytest

OPENING = """
import asyncio, dask, daskslurm, distributed, os, signal, threading, time
cluster = daskslurm.Cluster(local=True, device="cpu", workers_per_node=1)
with distributed.Client(cluster, set_as_default=False) as first:
    scheduler = first.run_on_scheduler(os.getpid)

def stall_the_scheduler():
    os.kill(scheduler, signal.SIGSTOP)
    threading.Timer(2, os.kill, [scheduler, signal.SIGCONT]).start()

def computes_on_the_cluster():
    return dask.delayed(os.getpid, pure=False)().compute() != os.getpid()
"""
FIRST_CONNECTION = """
async def main():
    stall_the_scheduler()
    async with distributed.Client(cluster.scheduler_address, asynchronous=True) as client:
        assert await client.submit(abs, -1) == 1
asyncio.run(main())
"""
SECOND_CONNECTION = """
with distributed.Client(cluster) as client:
    time.sleep(1)
    stall_the_scheduler()
    client.loop.add_callback(client.scheduler_comm.comm.abort)
    for status in ("connecting", "running"):
        while client.status != status:
            time.sleep(0.01)
    time.sleep(2)
    assert computes_on_the_cluster()
"""
CLOSING = """
time.sleep(1)
assert not computes_on_the_cluster()
cluster.close()
"""


@pytest.mark.parametrize("code", [FIRST_CONNECTION, SECOND_CONNECTION], ids=["first", "again"])
def test_a_client_that_gets_through_is_not_called_lost(home, code):
    env = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    argv = [sys.executable, "-c", OPENING + code + CLOSING]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=120, env=env)
    assert done.returncode == 0 and "is lost" not in done.stderr, done.stderr
