"""Moves a GPU object between workers, to the client and from it, and prints which way each took."""

import json
import sys

import frames
from distributed import Client

SIZE = int(sys.argv[1]) if sys.argv[1:] else 2_000_000

with Client() as client:
    names = sorted(client.run(lambda dask_worker: dask_worker.name).values())
    first, second, last = names[0], names[1], names[-1]
    made = client.submit(frames.make, SIZE, workers=[first])

    def examine_on(worker, frame):
        return client.submit(frames.examine, frame, workers=[worker], pure=False).result()

    found = {
        # The neighbour first: once another node has a copy, Dask may drop this node's as a spare.
        "to the second worker": examine_on(second, made),
        "to the last worker": examine_on(last, made),
        "gathered": frames.examine(made.result()),
        "scattered": examine_on(last, client.scatter(frames.make(SIZE // 2), workers=[last])),
        "in a graph": examine_on(first, frames.make(20_000)),
        "pools": [client.submit(frames.pool, workers=[name], pure=False).result() for name in names],
        "scheduler pool": client.run_on_scheduler(frames.pool),
    }
    print("FOUND", json.dumps(found))
