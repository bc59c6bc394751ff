"""Only this package reads `SLURM_*` variables and calls Slurm's commands."""
