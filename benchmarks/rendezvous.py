"""The real head with simulated agents, all in this process: join, report, probe, get a plan and start."""

import asyncio
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from benchmarks.peers import medians
from daskslurm import codec
from daskslurm.head.loop import Head
from daskslurm.node import facts
from daskslurm.node.cgroup import OomKills
from daskslurm.node.interfaces import Interface
from daskslurm.process import uptime
from daskslurm.protocol import agent, joining, roles
from daskslurm.protocol.hellos import AgentHello, Down, WorkerNetworkHello
from daskslurm.report import job_log
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import Request
from daskslurm.settings.options import Settings
from tests.unit.nodes import node

KEY, TIMEOUT = bytes(32), 30
_counts = Counter()


def _audit(event, arguments):
    _counts["files"] += event in ("open", "os.listdir") and "rendezvous-" in str(arguments[0])


def _caller(run, contact, kind, **fields):
    return joining.Caller(["127.0.0.1"], contact.port, KEY, joining.hello(kind, run, **fields))


async def _agent(run, contact, number, met):
    name = f"n{number}"

    async def open_session(run, contact, deadline):
        return await _caller(run, contact, AgentHello, node=name).open_session(TIMEOUT, deadline)

    def send(message):
        _counts["messages"] += 1
        head.send(message)

    _, head = await joining.join(lambda: run, open_session)
    address = f"10.0.{number // 200}.{number % 200 + 1}"
    send(agent.Facts(node(number, interfaces=(Interface("ib0", address, 16),))))
    async for message in head:
        _counts["messages"] += 1
        match message:
            case agent.TryNetwork():
                pulse = await _caller(run, contact, WorkerNetworkHello, node=name).open_session(TIMEOUT, TIMEOUT)
                send(agent.NetworkTried())
            case agent.Start(scheduler=scheduler) if scheduler:
                send(roles.Listening("", "", "", 0, ""))
            case roles.StartWorkers():
                send(roles.WorkersStarted("spill"))
            case roles.Verify():
                met.set()
            case agent.Stop():
                send(agent.Stopped())
                await asyncio.gather(pulse.close(), head.close())


async def _meet(directory, count):
    run, met = RunDirectory(Path(directory)), asyncio.Event()
    settings = Settings(local=True, node_timeout=TIMEOUT)  # on loopback, and without Slurm
    request = Request("1", tuple(f"n{number}" for number in range(count)), codec.plain(settings), created=time.time())
    head = Head(run, request, "n0", lambda group: None, OomKills())
    _counts.clear()
    began = time.perf_counter()
    contact = await head.listen(KEY)
    everyone = asyncio.gather(head.run(), *(_agent(run, contact, number, met) for number in range(count)))
    await asyncio.wait_for(met.wait(), 120)
    result = {"seconds": time.perf_counter() - began} | {name: total / count for name, total in _counts.items()}
    visitor = await _caller(run, contact, Down).call(TIMEOUT)
    await asyncio.wait_for(everyone, 120)
    visitor.close()
    await head.close()
    return result


@contextmanager
def _without_job_log():
    kept = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        job_log.flush()
        os.dup2(kept, 2)
        os.close(kept)


def measure(repeats):
    facts.raise_limits()
    sys.addaudithook(_audit)

    def once(count):
        with tempfile.TemporaryDirectory(prefix="rendezvous-") as directory, _without_job_log():
            return uptime.run(_meet(directory, count))

    return {count: medians([once(count) for _ in range(repeats)]) for count in (10, 100, 1000)}
