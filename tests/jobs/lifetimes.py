"""Prints what two workers draw before and after a restart, and how many of their tasks' programs outlive them."""

import gc
import json
import os
import random
import subprocess
import time

import numpy as np
import psutil
from distributed import Client, Future


def draw(dask_worker):
    import stateful

    stateful.log.write("written")
    gc.unfreeze()  # The libraries' generators, which the fork server made, are listed only then.
    kinds = (random.Random, np.random.RandomState, np.random.Generator)
    generators = [one for one in gc.get_objects() if isinstance(one, kinds)]
    first_draws = [one.random() for one in generators if one is not dask_worker.state.rng]  # Dask seeds that one.
    assert len(first_draws) > len(stateful.makers)
    return [stateful.name, Future._uid, *first_draws]


def start_programs():
    """One is plain, one has a session and an environment of its own, one ignores SIGTERM, and one is a daemon."""
    pids = [
        subprocess.Popen(["sleep", "300"]).pid,
        subprocess.Popen(["/bin/sleep", "300"], start_new_session=True, env={}).pid,
        subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 300"]).pid,
    ]
    return [
        *pids,
        int(subprocess.check_output("env -i /usr/bin/setsid /bin/sleep 300 >/dev/null & echo $!", shell=True)),
    ]


def alive(pids):
    give_up = time.monotonic() + 20
    while any(map(psutil.pid_exists, pids)) and time.monotonic() < give_up:
        time.sleep(0.05)
    return sum(map(psutil.pid_exists, pids))


with Client() as client:
    programs = client.run(start_programs)
    first, second = programs
    psutil.Process(client.run(os.getpid, workers=[first])[first]).kill()
    while first in client.nthreads():
        time.sleep(0.05)
    client.wait_for_workers(2)
    seen = {"after a neighbour's death": [alive(programs[first]), sum(map(psutil.pid_exists, programs[second]))]}
    seen["draws"] = list(client.run(draw).values())
    client.restart()
    seen["after a restart"] = alive(programs[second])
    seen["draws"] += client.run(draw).values()
    seen["at the end"] = [pid for pids in client.run(start_programs).values() for pid in pids]
    print("FOUND", json.dumps(seen))
