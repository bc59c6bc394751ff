"""Moves data from the first worker to the last, checks it, and prints how many RDMA packets that took."""

import json
import os
import subprocess
import sys
import zlib
from pathlib import Path

from distributed import Client


def packets():
    return sum(int(path.read_text()) for path in Path("/sys/class/infiniband").glob("*/ports/*/hw_counters/sent_pkts"))


with Client() as client:
    first, *_, last = sorted(client.nthreads())
    before = packets()
    data = client.submit(os.urandom, 20_000_000, workers=[first])
    here, there = (client.submit(zlib.crc32, data, workers=[worker], pure=False).result() for worker in (first, last))
    print("20 MB moved between two nodes,", "intact" if here == there else "DAMAGED")
    print("FOUND", json.dumps({"packets": packets() - before}))
    if sys.argv[1:]:
        subprocess.run(sys.argv[1:], check=True)
