"""This code runs inside Dask's nannies and workers."""
