"""Asking a running cluster's head for its status, or to stop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from daskslurm.auth import key
from daskslurm.link import Message
from daskslurm.rundir import paths
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import Contact
from daskslurm.supervise import joining

_DEADLINE = 5.0


def ask(run: RunDirectory, kind: str) -> Message | None:
    """None if the head does not answer."""
    if not (contact := run.read(Contact)):
        return None
    secret = key.read_key(paths.home())

    async def exchange() -> Message | None:
        try:
            link = await joining.call(run, contact.addresses, contact.port, secret, kind, _DEADLINE)
        except OSError:
            return None
        try:
            return await asyncio.wait_for(link.receive(), _DEADLINE)
        except TimeoutError:
            return None
        finally:
            await link.flush_and_close()

    try:
        asyncio.get_running_loop()
    except RuntimeError:  # no thread can be started at exit, which is when a forgotten Cluster is closed
        return asyncio.run(exchange())
    with ThreadPoolExecutor(1) as pool:  # a notebook's thread already runs a loop
        return pool.submit(asyncio.run, exchange()).result()
