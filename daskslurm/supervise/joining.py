"""Finding the head through the run directory, and linking to it."""

import asyncio
import time
from collections.abc import Callable, Sequence

from daskslurm.auth import channel
from daskslurm.link import Link
from daskslurm.rundir import store
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import Contact, Outcome

_ATTEMPT = 3.0
# Slurm uses a job id again after a reset. An outcome from long before we started is the earlier job's.
_CLOCK_SKEW = 300.0


def run_name(run: RunDirectory) -> str:
    return f"{run.job.id}/{run.path.name}"


async def call(
    run: RunDirectory,
    hosts: Sequence[str],
    port: int,
    key: bytes,
    kind: str,
    deadline: float,
    **fields: object,
) -> Link:
    link = await channel.dial(hosts, port, key, deadline)
    link.send(kind, run=run_name(run), **fields)
    return link


async def join(
    find: Callable[[], RunDirectory | None],
    key: Callable[[], bytes],
    kind: str,
    on_problem: Callable[[RunDirectory, str], None],
    **fields: object,
) -> tuple[RunDirectory, Link | Outcome]:
    """Try until linked, or until the run is seen to have ended. Callers bring the deadline."""
    began, attempt = time.time(), _ATTEMPT
    for pause in store.pauses():
        if run := find():
            names = store.listing(run.path)
            outcome = run.read(Outcome) if "outcome.json" in names else None
            if outcome and outcome.finished > began - _CLOCK_SKEW:
                return run, outcome
            if "contact.json" in names and (contact := run.read(Contact)):
                try:
                    return run, await call(run, contact.addresses, contact.port, key(), kind, attempt, **fields)
                except ConnectionError as error:
                    where = f"{', '.join(contact.addresses)} port {contact.port}"
                    on_problem(run, f"cannot reach the head on {contact.node} ({where}): {error}")
                    attempt += 0.5  # the head may be slow, not gone
        await asyncio.sleep(pause)
    raise AssertionError("pauses never end")
