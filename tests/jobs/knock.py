"""Tries each of the test cluster's addresses as a Dask peer, and prints what came of it."""

import asyncio
import json
import os
import sys

from distributed.comm import connect


async def knock(address):
    try:
        comm = await asyncio.wait_for(connect(address), 20)
        await comm.write({"op": "identity", "reply": True})
        return (await asyncio.wait_for(comm.read(), 20))["type"]
    except Exception as error:
        return f"{type(error).__name__}: {error}"


async def main():
    print("FOUND", json.dumps([await knock(address) for address in sys.argv[1:]]), flush=True)
    os._exit(0)


asyncio.run(main())
