"""Write made-up input for the recipes: python sample_data.py DIRECTORY"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr


def write_weather(directory, random):
    """Write one NetCDF file of daily temperatures for each of three years."""
    directory.mkdir(parents=True, exist_ok=True)
    grid = {"lat": np.linspace(-80, 80, 9), "lon": np.linspace(0, 340, 18)}
    for year in (2021, 2022, 2023):
        days = pd.date_range(f"{year}-01-01", f"{year}-12-31")
        season = 10 * np.sin(2 * np.pi * days.day_of_year.to_numpy() / 365)
        values = 285 + season[:, None, None] + random.normal(size=(len(days), 9, 18))
        weather = xr.Dataset({"temperature": (("time", "lat", "lon"), values)}, {"time": days, **grid})
        weather.to_netcdf(directory / f"{year}.nc")


def write_trips(directory, random, rows=5000):
    """Write one Parquet file of taxi trips for each of four months. A few trips have no distance."""
    directory.mkdir(parents=True, exist_ok=True)
    for month in range(1, 5):
        distance = random.exponential(5, rows).round(1)
        minutes = 3 * distance + random.exponential(4, rows)
        trips = {
            "start": pd.Timestamp(2023, month, 1) + pd.to_timedelta(random.integers(28 * 86400, size=rows), unit="s"),
            "zone": random.integers(10, size=rows),
            "distance": distance,
            "minutes": minutes,
            "fare": 3 + 2 * distance + 0.5 * minutes + random.normal(size=rows),
        }
        pd.DataFrame(trips).to_parquet(directory / f"2023-{month:02}.parquet")


if __name__ == "__main__":
    target, random = Path(sys.argv[1]), np.random.default_rng(0)
    write_weather(target / "weather", random)
    write_trips(target / "trips", random)
