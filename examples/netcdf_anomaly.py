"""Subtract each month's mean from daily temperatures in many NetCDF files."""

import sys

import xarray as xr
from distributed import Client


def subtract_means(chunk, means):
    return (chunk.groupby("time.month") - means).drop_vars("month")


source, target = sys.argv[1:]

with Client(), xr.open_mfdataset(f"{source}/*.nc", parallel=True) as weather:
    daily = weather.temperature.chunk(time=365)  # Zarr needs chunks of equal size
    means = daily.groupby("time.month").mean().compute()  # small enough to fetch
    anomaly = daily.map_blocks(subtract_means, args=[means], template=daily)
    anomaly.rename("anomaly").to_zarr(target, mode="w", consolidated=False)
    print(f"wrote {anomaly.sizes['time']} days to {target}")
