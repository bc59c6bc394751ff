"""Work that outlasts a time limit: finished blocks go to a Zarr store, and a requeued job does the rest.

daskslurm submit -N2 -t 10 --max-requeues 5 -- python examples/checkpoint.py result.zarr
"""

import argparse
import sys
import time

import numpy as np
import zarr
from distributed import Client, wait

import daskslurm

BLOCK = 1000
REQUEUE = 99


def compute(index, seconds):
    time.sleep(seconds)  # in place of real work
    return np.random.default_rng(index).random(BLOCK)


def write_block(path, index, seconds):
    store = zarr.open_group(path, mode="r+")
    store["values"][index] = compute(index, seconds)
    store["done"][index] = True  # only afterwards, so that a block cut short is done again


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path")
    parser.add_argument("--blocks", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=5, help="how long a block takes")
    arguments = parser.parse_args()

    store = zarr.open_group(arguments.path, mode="a")
    # A chunk for each block, so that no two workers write one file.
    store.require_array("values", shape=(arguments.blocks, BLOCK), chunks=(1, BLOCK), dtype="f8")
    done = store.require_array("done", shape=(arguments.blocks,), chunks=(1,), dtype="bool")
    remaining = np.flatnonzero(~done[:]).tolist()
    print(f"{arguments.blocks - len(remaining)} blocks are done, {len(remaining)} to go")

    with Client() as client:
        width, running = sum(client.nthreads().values()), set()
        while running or (remaining and not daskslurm.ending()):
            while remaining and len(running) < width and not daskslurm.ending():
                running.add(client.submit(write_block, arguments.path, remaining.pop(0), arguments.seconds))
            finished, running = wait(running, return_when="FIRST_COMPLETED")
            client.gather(list(finished))  # raises if one failed
    if remaining:
        print(f"time is short: {len(remaining)} blocks are left for the next run")
        sys.exit(REQUEUE)
    print("all blocks are done")


if __name__ == "__main__":
    main()
