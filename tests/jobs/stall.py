"""Workers and this command connect and send while one end stands still, as under a task that holds the GIL."""

import asyncio
import ctypes
import gc
import json
import os
import subprocess
import sys
import time

import numpy as np
from distributed import Client
from distributed.core import connect
from distributed.protocol import to_serialize

from daskslurm.comm import authentication

STALL = 7  # UCXX itself allows 5 s


def hold_gil(seconds=STALL):
    ctypes.PyDLL(None).sleep(seconds)


async def greet(peer, delay=0):
    await asyncio.sleep(delay)
    comm = await connect(peer)
    await comm.write({"op": "identity"})
    kind = (await comm.read())["type"]
    await comm.close()
    return kind


async def stall_in(delay, seconds=STALL):
    asyncio.get_running_loop().call_later(delay, hold_gil, seconds)


async def call_and_stall(peer):
    """The calls are spread out, so that the stall finds some at each step."""
    await stall_in(0.04)
    return await asyncio.gather(*(greet(peer, number * 0.002) for number in range(20)))


async def give_up(peer):
    """Cancels connections and large messages part-way, and then takes the memory that they freed."""

    async def send(comm):
        await comm.write({"op": "daskslurm_sink", "data": to_serialize(np.ones(5_000_000)), "reply": True})
        await comm.read()

    comms = [await connect(peer) for _ in range(3)]
    await asyncio.sleep(1.5)  # the peer stands still by now
    attempts = [*map(send, comms), *(greet(peer) for _ in range(20))]
    ends = await asyncio.gather(*(asyncio.wait_for(one, 0.5) for one in attempts), return_exceptions=True)
    ends = sorted({type(end).__name__ for end in ends})
    gc.collect()  # tracebacks held the buffers
    taken = [bytearray(16) for _ in range(50_000)]
    await asyncio.sleep(3)
    return {"ends": ends, "overwritten": any(map(any, taken))}


def be_impatient():
    authentication.HANDSHAKE_TIMEOUT = 1


async def outlast(peer):
    """Our own deadline passes at both ends: first for calls to a peer that stands still, then for its calls."""
    ends = await asyncio.gather(*(greet(peer, 0.5) for _ in range(10)), return_exceptions=True)
    await asyncio.sleep(2.5)
    await stall_in(0.04, 3)
    await asyncio.gather(*(greet(peer, number * 0.002) for number in range(20)), return_exceptions=True)
    return [*sorted({type(end).__name__ for end in ends}), await greet(peer)]


async def stall_and_die():
    subprocess.Popen(["sh", "-c", f"sleep 3; kill -KILL {os.getpid()}"])
    await stall_in(0.2, 30)


async def call_the_dead(peer):
    began = time.monotonic()
    try:
        await greet(peer)
    except OSError:
        return time.monotonic() - began


def main(case):
    client = Client()
    first, second = client.nthreads()
    before = client.run(os.getpid)
    if case == "caller":
        found = client.run(call_and_stall, second, workers=[first])[first]
    elif case == "listener":
        client.run(stall_in, 0.2, workers=[second])
        from_worker = client.run(greet, second, 0.5, workers=[first], asynchronous=True)
        from_scheduler = client.run_on_scheduler(greet, second, 0.5, asynchronous=True)

        async def from_every_role():
            return await asyncio.gather(from_worker, from_scheduler, greet(second, 0.5))

        by_worker, *others = client.sync(from_every_role)
        found = [by_worker[first], *others]
    elif case == "cancelled":
        client.run(stall_in, 1, 3, workers=[second])
        found = client.run(give_up, second, workers=[first])[first]
    elif case == "deadline":
        client.run(be_impatient)
        client.run(stall_in, 0.2, 3, workers=[second])
        found = client.run(outlast, second, workers=[first])[first]
    elif case == "dead":
        client.run(stall_and_die, workers=[second])
        time.sleep(0.5)
        print("FOUND", json.dumps(client.run(call_the_dead, second, workers=[first])[first]))
        return
    print("FOUND", json.dumps({"answers": found, "same workers": client.run(os.getpid) == before}))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        main(name)
