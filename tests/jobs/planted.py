"""Jobs that each waste their time in one known way, and healthy ones: NAME."""

import os
import subprocess
import sys
import threading
import time

import dask
import dask.array as da
import numpy as np
from distributed import Client, LocalCluster, Lock, wait

SECONDS = 16


def burn(seconds, *_):
    """Keep a CPU busy for this long by the clock, however many others share it."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        sum(range(2000))


def sweep(client, function, *arguments, rounds):
    count = rounds * sum(client.nthreads().values())
    client.gather(client.map(function, *([one] * count for one in arguments), pure=False))


def repeat(call):
    end = time.monotonic() + SECONDS
    while time.monotonic() < end:
        call()


def unused_no_client():
    burn(SECONDS)


def unused_local_cluster():
    with (
        LocalCluster(n_workers=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None) as own,
        Client(own) as client,
    ):
        client.submit(time.sleep, SECONDS).result()


def command_before(client):
    time.sleep(SECONDS)
    sweep(client, burn, 0.5, rounds=6)


def command_between(client):
    for _ in range(8):
        sweep(client, burn, 0.3, rounds=2)
        burn(1.9)


def serial_chain(client):
    link = None
    for _ in range(2 * SECONDS + 8):
        link = dask.delayed(burn)(0.5, link)
    link.compute()


def serial_loop(client):
    for _ in range(SECONDS + 4):
        client.submit(burn, 1, pure=False).result()


def straggler_same_name(client):
    client.gather(client.map(burn, [0.2] * 60 + [SECONDS + 4], pure=False))


def straggler_own_name(client):
    parts = [dask.delayed(burn)(0.2) for _ in range(60)] + [dask.delayed(lambda: burn(SECONDS + 8), name="big")()]
    dask.delayed(len)(parts).compute()


def small_tasks_map(client):
    repeat(lambda: client.gather(client.map(abs, range(4000), pure=False)))


def small_tasks_chunks(client):
    repeat(lambda: da.random.random(40_000, chunks=10).sum().compute())


def waiting_sleep(client):
    sweep(client, time.sleep, 1, rounds=SECONDS)


def waiting_lock(client):
    def write(lock):
        with lock:
            burn(0.25)

    sweep(client, write, Lock("file"), rounds=SECONDS + 8)


def memory_spilling(client):
    held = da.random.random((96, 2**21), chunks=(1, -1)).persist()
    for _ in range(2):
        repeat(lambda: held.sum().compute())


def memory_deaths(client):
    def fit(number):
        burn(3)
        if not os.path.exists(f"tried-{number}"):
            open(f"tried-{number}", "w").close()
            held = b"x" * 700 * 2**20
            time.sleep(5)
            return len(held)
        return 0

    client.gather(client.map(fit, range(16)))


def transfer_pairs(client):
    workers = list(client.nthreads())

    def exchange():
        made = [client.submit(np.ones, 2**20, workers=[one], pure=False) for one in workers * 3]
        wait([client.submit(len, one, workers=[workers[(index + 2) % 4]]) for index, one in enumerate(made)])

    repeat(exchange)


def transfer_all_to_all(client):
    held = da.random.random((8, 2**20), chunks=(1, -1)).persist()
    repeat(lambda: (held[:, None] * held[None, :]).sum().compute())


def _on_slow_node():
    return os.environ["SLURMD_NODENAME"] == "node02"


def slow_node_cpu(client):
    def fit(seconds):
        burn(seconds * (6 if _on_slow_node() else 1))

    sweep(client, fit, 0.2, rounds=6 * SECONDS)


def slow_node_disk(client):
    def read(seconds):
        burn(seconds)
        time.sleep(_on_slow_node())

    sweep(client, read, 0.2, rounds=6 * SECONDS)


def gpu_idle_cpu_tasks(client):
    sweep(client, burn, 0.5, rounds=2 * SECONDS)


gpu_idle_cpu_workers = gpu_idle_cpu_tasks
healthy_gpu = waiting_sleep


def healthy_sweep(client):
    client.gather(client.map(burn, np.random.default_rng(0).uniform(0.1, 0.9, 8 * SECONDS).tolist()))


def healthy_array(client):
    x = da.random.random((4000, 20_000), chunks=(1000, 1000))
    repeat(lambda: (da.sin(x) ** 2 + da.exp(x)).mean(axis=0).compute())


def healthy_programs(client):
    sweep(client, subprocess.run, ["timeout", "1", "sha256sum", "/dev/zero"], rounds=SECONDS)


def healthy_own_threads(client):
    """Each node has one task, which uses all of its CPUs."""

    def train():
        threads = [threading.Thread(target=repeat, args=(lambda: np.sin(np.ones(2**18)),)) for _ in range(2)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]

    wait([client.submit(train, workers=[one], pure=False) for one in sorted(client.nthreads())[::2]])


if __name__ == "__main__":
    job = globals()[sys.argv[1].replace("-", "_")]
    job() if sys.argv[1].startswith("unused") else job(Client())
