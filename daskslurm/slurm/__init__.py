"""The only reader of `SLURM_*` variables and caller of Slurm's commands."""
