#!/bin/bash
# A Dask cluster over InfiniBand or RoCE, with RDMA proven before it is called ready.
#   sbatch -N4 --gpus-per-node=8 sbatch/ib.sh python job.py   # run a script, then release the nodes
#   sbatch -N4 --gpus-per-node=8 sbatch/ib.sh                 # keep a cluster up for notebooks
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
exec daskslurm up --mode ib "$@"
