"""Kills a GPU worker whose memory its neighbour has read, and prints what the node's workers are afterwards."""

import json
import os
import signal
import sys
import time

import frames
import rmm
from distributed import Client

client = Client()


def pids():
    return dict(client.run(lambda dask_worker: (dask_worker.name, os.getpid()), on_error="ignore").values())


def wait_for_file(path):
    while not os.path.exists(path):
        time.sleep(0.05)


before = pids()
first, second = sorted(before)
made = client.submit(frames.make, 1_000_000, workers=[first])
assert client.submit(frames.examine, made, workers=[second]).result() != "DAMAGED"
del made
running = client.map(wait_for_file, [os.path.abspath("release")] * 2, pure=False)
while len(client.call_stack()) < 2:
    time.sleep(0.05)
if sys.argv[1:] == ["hog"]:  # this command takes the dead worker's place on its GPU
    os.kill(before[first], signal.SIGSTOP)
    hog = [rmm.DeviceBuffer(size=500 * 2**20) for _ in range(20)]
os.kill(before[first], signal.SIGKILL)

give_up = time.monotonic() + 90
while len(after := pids()) < 2 or after[first] == before[first]:
    assert time.monotonic() < give_up, after
    time.sleep(0 if sys.argv[1:] == ["keep-asking"] else 0.2)
# Only the task of the worker that was killed is under suspicion.
assert client.run_on_scheduler(lambda dask_scheduler: sum(one.suspicious for one in dask_scheduler.tasks.values())) == 1
open("release", "w").close()
client.gather(running)
again = client.submit(frames.make, 2_000_000, workers=[first])
found = {
    "replaced": sorted(name for name in after if after[name] != before[name]),
    "pools": [client.submit(frames.pool, workers=[name], pure=False).result()[0] for name in (first, second)],
    "moved": client.submit(frames.examine, again, workers=[second]).result(),
}
print("FOUND", json.dumps(found))
