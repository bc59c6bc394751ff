"""workload.py, with the imports that a script for dask.dataframe begins with."""

import runpy

import dask.dataframe  # noqa: F401
import distributed  # noqa: F401

runpy.run_path("workload.py", run_name="__main__")
