"""Asking a running cluster's head for its status, to stay, or to stop."""

import asyncio
import os
import socket
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from daskslurm.auth import key
from daskslurm.protocol import channel, joining
from daskslurm.protocol.hellos import Answer, Hello, Hold, Release
from daskslurm.rundir import paths
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import Contact

T = TypeVar("T")
_TIMEOUT, _REFUSAL_TIMEOUT = 5.0, 0.5
_NONCE = os.urandom(8).hex()  # Processes on two hosts may have the same id.


def ask(run: RunDirectory, question: type[Hello], **fields: Any) -> Answer | None:
    """Send the request, and return the answer, or None if the head does not answer."""
    answer, connection = _ask(run, question, fields)
    if connection:
        connection.close()
    return answer


def hold(run: RunDirectory, keep: bool = False, releases: bool = False) -> tuple[Answer | None, socket.socket | None]:
    """Count as a holder of the cluster until the returned connection is closed, or this process dies."""
    return _ask(run, Hold, {"process": _this_process(), "keep": keep, "releases": releases})


def release(run: RunDirectory) -> Answer | None:
    """Have the cluster stop once no other process holds it. The answer says whether it is stopping now."""
    return ask(run, Release, process=_this_process())


def is_refused(contact: Contact) -> bool:
    """Return whether the head's node answers that nothing listens on the head's port."""
    return _run(channel.is_refused(contact.addresses[0], contact.port, _REFUSAL_TIMEOUT))


def _this_process() -> str:
    return f"{_NONCE}-{os.getpid()}"


def _ask(
    run: RunDirectory, question: type[Hello], fields: dict[str, Any]
) -> tuple[Answer | None, socket.socket | None]:
    if not (contact := run.read(Contact)):
        return None, None
    caller = joining.Caller(
        contact.addresses, contact.port, key.read_key(paths.home()), joining.hello(question, run, **fields)
    )

    async def exchange() -> tuple[Answer | None, socket.socket | None]:
        try:
            link = await caller.call(_TIMEOUT)
        except OSError:
            return None, None
        try:
            answer = await asyncio.wait_for(link.receive(), _TIMEOUT)
            return (answer, link.duplicate_socket()) if isinstance(answer, Answer) else (None, None)
        except TimeoutError:
            return None, None
        finally:
            await link.flush_and_close()

    return _run(exchange())


def _run(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        asyncio.get_running_loop()
    except RuntimeError:  # No thread can be started at exit, which is when a forgotten Cluster is closed.
        return asyncio.run(coroutine)
    with ThreadPoolExecutor(1) as pool:  # A notebook's thread already runs a loop.
        return pool.submit(asyncio.run, coroutine).result()
