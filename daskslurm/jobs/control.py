"""Asking a running cluster's head for its status, or to stop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from daskslurm.auth import key
from daskslurm.protocol import joining
from daskslurm.protocol.hellos import Answer, Hello
from daskslurm.rundir import paths
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import Contact

_DEADLINE = 5.0


def ask(run: RunDirectory, question: type[Hello], **fields: Any) -> Answer | None:
    """None if the head does not answer."""
    if not (contact := run.read(Contact)):
        return None
    caller = joining.Caller(
        contact.addresses, contact.port, key.read_key(paths.home()), joining.hello(question, run, **fields)
    )

    async def exchange() -> Answer | None:
        try:
            link = await caller.call(_DEADLINE)
        except OSError:
            return None
        try:
            answer = await asyncio.wait_for(link.receive(), _DEADLINE)
            return answer if isinstance(answer, Answer) else None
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
