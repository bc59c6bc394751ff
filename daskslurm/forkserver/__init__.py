"""The fork server imports Dask once on each node, and forks the scheduler and the workers."""
