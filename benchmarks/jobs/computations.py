"""Ordinary computations. Each checks its result."""

import time
from functools import partial

import dask.array as da
import dask.datasets
import merge
import numpy as np
import pandas as pd
import xarray as xr

COLUMNS = 1000


def arrays(chunk_bytes, total_bytes):
    """The spread of a wind speed."""
    shape, chunks = (total_bytes // 8 // COLUMNS, COLUMNS), (chunk_bytes // 8 // COLUMNS, COLUMNS)
    random = da.random.default_rng(0)
    east, north = (random.random(shape, chunks=chunks) for _ in range(2))
    assert abs(da.sqrt(east**2 + north**2).std(axis=0).mean().compute() - 0.2849) < 0.001


def merge_frames():
    assert merge.merge(merge.ROWS) == (merge.ROWS, merge.ROWS)


def group_by():
    """Each month's mean and spread over twelve years of daily maps."""
    days = pd.date_range("2000-01-01", "2011-12-31")
    values = da.random.default_rng(0).random((len(days), 180, 180), chunks=(365, 90, 180))
    months = xr.DataArray(values, {"time": days}, ("time", "lat", "lon")).groupby("time.month")
    climate = xr.Dataset({"mean": months.mean(), "spread": months.std()}).compute()
    assert abs(climate["mean"].mean() - 0.5) < 0.001 and abs(climate["spread"].mean() - 12**-0.5) < 0.001


def rechunk():
    """Rows become columns, so that every worker sends every other many small pieces."""
    values = da.random.default_rng(0).random((8000, 8000), chunks=(200, -1))
    assert abs(values.rechunk((-1, 200)).map_blocks(np.sort, axis=0)[4000].mean().compute() - 0.5) < 0.001


def text_columns():
    frame = dask.datasets.timeseries("2000-01-01", "2000-03-01", seed=0)
    assert len(frame.assign(name=frame.name.str.upper()).groupby("name").x.std().compute()) == 26


def small_tasks(client):
    assert sum(client.gather(client.map(abs, range(10_000)))) == sum(range(10_000))


def _imports():
    import dask.array
    import dask.dataframe  # noqa: F401
    import xarray  # noqa: F401


def _cpu_seconds(client):
    return sum(client.run(time.process_time).values())


def time_all(client, only=()):
    """Seconds for each, and the workers' CPU seconds. Imports are not timed."""
    computations = {
        "2 MB chunks": partial(arrays, 2 * 10**6, 10**9),
        "15 MB chunks": partial(arrays, 15 * 10**6, 24 * 10**8),
        "128 MB chunks": partial(arrays, 128 * 10**6, 2560 * 10**6),
        "merge": merge_frames,
        "group-by": group_by,
        "rechunk": rechunk,
        "text columns": text_columns,
        "small tasks": partial(small_tasks, client),
    }
    client.run(_imports)
    found = {}
    for name in only or computations:
        cpu, began = _cpu_seconds(client), time.perf_counter()
        computations[name]()
        found[name] = time.perf_counter() - began
        found[f"{name}, CPU"] = _cpu_seconds(client) - cpu
    return found
