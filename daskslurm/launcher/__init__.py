"""The process that `daskslurm up` was typed as: srun, signals and the last report."""
