"""Estimate pi from 10 million random points."""

import dask.array as da
from distributed import Client

with Client() as client:  # no address: daskslurm provides it
    points = da.random.default_rng(0).random((10_000_000, 2), chunks=(500_000, 2))
    inside = (points**2).sum(axis=1) < 1
    print(f"pi is about {4 * inside.mean().compute():.2f}")
