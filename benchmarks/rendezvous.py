"""The real meeting code with simulated agents, all in this process: join, report, probe, and get a plan."""

import asyncio
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.peers import medians
from daskslurm.auth import channel
from daskslurm.node import facts
from daskslurm.node.interfaces import Interface
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import Contact, Request
from daskslurm.settings.options import Settings
from daskslurm.supervise import joining
from daskslurm.supervise.meeting import Meeting
from daskslurm.supervise.roster import Roster
from daskslurm.supervise.startup import Startup
from daskslurm.supervise.verdict import Verdict
from tests.unit.nodes import node

KEY = bytes(32)
_counts = Counter()


def _audit(event, arguments):
    _counts["files"] += event in ("open", "os.listdir") and "rendezvous-" in str(arguments[0])


class _Chair:
    def heard(self, node, message):
        _counts["messages"] += 1

    def lost(self, node, silent, on_fast_network):
        raise AssertionError(f"lost {node}")


async def _agent(run, number, port):
    name = f"n{number}"
    _, link = await joining.join(lambda: run, lambda: KEY, "agent", lambda *_: None, node=name)
    link.send(
        "facts", facts=node(number, interfaces=(Interface("ib0", f"10.0.{number // 200}.{number % 200 + 1}", 16),))
    )
    async for message in link:
        _counts["messages"] += 1
        if message["kind"] == "probe":
            pulse = await joining.call(run, ["127.0.0.1"], port, KEY, "pulse", 30, node=name)
            link.send("probed", problem="")
        elif message["kind"] == "plan":
            link.send("listening", fast_address="")
        elif message["kind"] == "relay":
            link.send("started")
        else:
            link.send("stopped")
            link.close()
            pulse.close()


async def _meet(directory, count):
    run, names, settings = RunDirectory(Path(directory)), [f"n{number}" for number in range(count)], Settings()
    meeting = Meeting(joining.run_name(run), names, 30, _Chair(), None)
    roster = Roster(run, settings, "n0", meeting, Verdict(), print)
    startup = Startup(Request("1", tuple(names), {}), settings, "n0", meeting, roster, lambda: None)
    _counts.clear()
    began = time.perf_counter()
    server = await channel.listen("127.0.0.1", KEY, meeting.welcome)
    port = server.sockets[0].getsockname()[1]
    run.write(Contact("n0", ("127.0.0.1",), port))
    agents = asyncio.gather(*(_agent(run, number, port) for number in range(count)))
    await startup.meet()
    await startup.start(await startup.make_plan())
    result = {"seconds": time.perf_counter() - began} | {name: total / count for name, total in _counts.items()}
    await meeting.adjourn("", (), 30)
    await agents
    server.close()
    return result


def measure(repeats):
    facts.raise_limits()
    sys.addaudithook(_audit)

    def once(count):
        with tempfile.TemporaryDirectory(prefix="rendezvous-") as directory:
            return asyncio.run(_meet(directory, count))

    return {count: medians([once(count) for _ in range(repeats)]) for count in (10, 100, 1000)}
