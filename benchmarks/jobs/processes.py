"""Prints the CPU seconds that each kind of process has used on all nodes, and its PSS on the last."""

import json
import os
from collections import Counter

from distributed import Client


def costs(workers, scheduler):
    import psutil

    server = psutil.Process().parent()
    agent = server.parent()
    kinds = {agent: "agents", server: "fork servers"}
    kinds |= {child: "the command" for child in agent.children() if child != server}
    for child in server.children():
        kinds[child] = "workers" if child.pid in workers else "scheduler" if child.pid == scheduler else "nannies"
    for process in psutil.process_iter(["cmdline", "uids"]):
        if process.info["uids"].real == os.getuid() and "/daskslurm up " in " ".join(process.info["cmdline"] or ()):
            kinds[process] = "launcher"
    cpu = [(kind, sum(process.cpu_times()[:2])) for process, kind in kinds.items()]
    return cpu, [(kind, process.memory_full_info().pss) for process, kind in kinds.items()]


with Client() as client:
    places = client.run(lambda: (os.uname().nodename, os.getpid()))
    head, scheduler = client.run_on_scheduler(lambda: (os.uname().nodename, os.getpid()))
    one_each = {host: address for address, (host, _) in places.items()}
    cpu = Counter()
    for host, address in sorted(one_each.items(), key=lambda item: item[0] != head):
        own = [pid for where, pid in places.values() if where == host]
        seconds, sizes = client.run(costs, own, scheduler if host == head else None, workers=[address])[address]
        memory = Counter()
        for totals, pairs in ((cpu, seconds), (memory, sizes)):
            for kind, amount in pairs:
                totals[kind] += amount
    print("FOUND", json.dumps({kind: {"cpu": cpu[kind], "memory": memory[kind]} for kind in cpu}))
