"""An agent runs on each node, starts its Dask processes, and cleans up after them."""
