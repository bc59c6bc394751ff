"""Write what users read of a run: the job log, the ready lines and the failure report."""
