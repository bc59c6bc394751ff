"""The commonest job at a centre: a mean over a few dozen NetCDF files, which are opened in parallel."""

import json

import numpy as np
import xarray as xr
from distributed import Client

for day in range(36):
    values = ("time", "y", "x"), np.full((1, 50, 50), float(day))
    xr.Dataset({"t": values}, {"time": [day]}).to_netcdf(f"day-{day}.nc", engine="netcdf4")

means = []
with Client():
    for _ in range(15):
        with xr.open_mfdataset("day-*.nc", parallel=True) as days:
            means.append(float(days.t.mean()))
print("FOUND", json.dumps(means))
