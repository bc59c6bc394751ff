"""This code runs inside Dask's scheduler."""
