"""What runs inside Dask: the fork server, the scheduler, nannies, workers and comms."""
