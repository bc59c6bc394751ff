"""Opens badly on the test cluster's scheduler and head, and then does the owner's work beside idle connections."""

import json
import resource
import socket
import sys
from pathlib import Path

from distributed import Client

job = Path(sys.argv[1])
host, port = json.loads((job / "scheduler.json").read_text())["address"].split("//")[1].split(":")
head = json.loads((job / "run-1/contact.json").read_text())["port"]
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

idle = []
for target in ((host, int(port)), (host, head)):
    for opening in (b"x" * 42, b"DASK", b"DASKSLURM\x02" + bytes(32), b"DASKSLURM\x01" + bytes(64), bytes(2**22)):
        with socket.create_connection(target, timeout=20) as connection:
            try:
                connection.sendall(opening)
                connection.shutdown(socket.SHUT_WR)
                answer = connection.makefile("rb").read()
            except ConnectionError:
                answer = b""
            assert len(answer) <= 74 and not any(answer[42:]), answer
    idle += [socket.create_connection(target, timeout=20) for _ in range(500)]

with Client(scheduler_file=job / "scheduler.json") as client:
    print("the owner gets", client.submit(sum, [20, 22]).result(timeout=30))
