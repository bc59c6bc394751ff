"""Merge two frames of several million rows, and check the result: python examples/merge.py [ROWS]"""

import sys
import time

import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client

ROWS = 4_000_000
PARTITIONS = 32
STRIDE = 1_000_003  # a prime, so that multiplying by it scatters the keys without repeating one


def left_part(index, rows):
    keys = np.arange(index, rows, PARTITIONS)
    return pd.DataFrame({"key": keys, "x": 2 * keys})


def right_part(index, rows):
    keys = np.arange(index, rows, PARTITIONS) * STRIDE % rows
    return pd.DataFrame({"key": keys, "y": 3 * keys})


def merge(rows):
    """Returns how many rows matched, and how many of those hold the right pair of values."""
    left = dd.from_map(left_part, range(PARTITIONS), rows=rows, meta=left_part(0, 1))
    right = dd.from_map(right_part, range(PARTITIONS), rows=rows, meta=right_part(0, 1))
    merged = left.merge(right, on="key")
    return dd.compute(merged.key.count(), (3 * merged.x == 2 * merged.y).sum())


def main():
    rows = int(sys.argv[1]) if len(sys.argv) > 1 else ROWS
    with Client() as client:
        started = time.perf_counter()
        matched, right = merge(rows)
        seconds = time.perf_counter() - started
        print(f"merged {matched:,} rows on {len(client.nthreads())} workers in {seconds:.1f} s")
    if not matched == right == rows:
        sys.exit(f"wrong result: {rows:,} rows went in, and {right:,} came out right")
    print("the result is correct")


if __name__ == "__main__":
    main()
