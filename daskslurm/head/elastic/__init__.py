"""The cluster's side of the jobs that join it: asking Slurm for them, letting them in, and letting them go."""
