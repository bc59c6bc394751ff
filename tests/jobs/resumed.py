"""A script of two steps for a stock Dask cluster. Each task leaves a line in `ran` when it has finished."""

import time

import dask.array as da
import numpy as np
import xarray as xr
from distributed import Client, LocalCluster

from daskslurm import resume

ITEMS, CHUNKS = 120, 60


def simulate(seed):
    time.sleep(0.1)
    with open("ran", "a") as file:
        file.write(f"{seed}\n")
    return np.random.default_rng(seed).random(20_000 if seed % 10 == 0 else 3)


def slowly(block, block_id):
    return block + simulate(ITEMS + block_id[0]).sum()


def dataset():
    values = (
        da.random.default_rng(1).random((CHUNKS * 10, 500), chunks=(10, -1)).map_blocks(slowly, meta=np.empty((0, 0)))
    )
    return xr.Dataset({"t": (("x", "y"), values)}, {"x": np.arange(CHUNKS * 10)}, {"history": time.ctime()})


if __name__ == "__main__":
    local = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "processes": False,
        "protocol": "tcp",
        "n_workers": 1,
        "threads_per_worker": 2,
    }
    with LocalCluster(**local) as cluster, Client(cluster):
        results = resume.map(simulate, range(ITEMS), store="sweep")
        resume.to_zarr(dataset(), "result.zarr")
    print(sum(one.sum() for one in results))
