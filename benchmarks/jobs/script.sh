#!/bin/bash
# A well-tuned hand-written launch: nothing sleeps, and scheduler, workers and client all start at once.
workload=$1 nodes=$2 per_node=$3 interface=$4
network=()
[ "$interface" = default ] || network=(--interface "$interface")
common=(--scheduler-file scheduler.json --no-dashboard "${network[@]}")
[ "$workload" = merging.py ] && common+=(--preload dask.dataframe)

rm -f scheduler.json
dask scheduler "${common[@]}" --port 0 --dashboard-address :0 &
srun --ntasks-per-node=1 --whole \
    dask worker "${common[@]}" --nworkers "$per_node" --nthreads "$THREADS" --memory-limit "${MEMORY}MB" &
python "$workload" script "$nodes" "$per_node" "$interface" "${@:5}"
