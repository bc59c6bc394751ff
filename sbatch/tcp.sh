#!/bin/bash
# A Dask cluster over TCP, on the fastest network that the nodes share.
#   sbatch -N4 sbatch/tcp.sh python job.py   # run a script, then release the nodes
#   sbatch -N4 sbatch/tcp.sh                 # keep a cluster up for notebooks
#SBATCH --job-name=daskslurm
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=01:00:00
#SBATCH --open-mode=append

# Activate the environment that has daskslurm here, unless you submit from within it:
#   source ~/venvs/dask/bin/activate

exec daskslurm up --mode tcp -- "$@"
