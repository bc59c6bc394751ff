#!/bin/bash
# A Dask cluster over TCP, on the fastest network that the nodes share.
#   sbatch -N4 sbatch/tcp.sh python job.py   # run a script, then release the nodes
#   sbatch -N4 sbatch/tcp.sh                 # keep a cluster up for notebooks
# Options of `daskslurm up` go before the command, as in: --memory-limit 4GB -- python job.py

#SBATCH --job-name=daskslurm
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --time=01:00:00
#SBATCH --open-mode=append

# Activate the environment that has daskslurm here, unless you submit from within it:
#   source ~/venvs/dask/bin/activate

if ! command -v daskslurm >/dev/null; then
    echo "daskslurm is not on PATH; activate its environment in this script, or submit with --export=ALL" >&2
    exit 127
fi
exec daskslurm up --mode tcp "$@"
