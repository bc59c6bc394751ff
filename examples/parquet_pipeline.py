"""Read taxi trips from Parquet, filter them, and write daily totals by zone."""

import sys

import dask.dataframe as dd
from distributed import Client

source, target = sys.argv[1:]

with Client():
    trips = dd.read_parquet(source, columns=["start", "zone", "distance", "fare"])
    trips = trips[trips.distance > 0]
    trips["day"] = trips.start.dt.floor("D")
    totals = trips.groupby(["day", "zone"])[["distance", "fare"]].sum()
    totals.reset_index().to_parquet(target, write_index=False, overwrite=True)
    print(f"wrote daily totals to {target}")
