"""One live cluster for each name, however many processes ask at once."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from daskslurm.errors import DaskSlurmError, UsageError
from daskslurm.jobs import lookup, waiting
from daskslurm.jobs.lookup import JobStatus
from daskslurm.rundir import names, store
from daskslurm.rundir.paths import JobDirectory
from daskslurm.rundir.records import Claim

# For another process to submit its job. After that it is taken for dead.
_PATIENCE = 180.0


def obtain(name: str, start: Callable[[], JobDirectory], own: JobDirectory | None = None) -> JobStatus | None:
    """Return the live cluster of that name, or else call `start` and give the name to its job.

    `own` is the job that this process starts a cluster in, which may have got the name when it was submitted.
    """
    awaited, give_up = 0, 0.0
    for pause in store.pauses(first=0.05, longest=0.5):
        number, claim = names.latest(name)
        if number != awaited:
            awaited, give_up = number, time.monotonic() + _PATIENCE
        if _is_under_way(claim) and time.monotonic() < give_up:
            time.sleep(pause)
            continue
        is_own = own and (claim.cluster, claim.job) == (own.cluster, own.id)
        if claim.job and not is_own and (found := lookup.holder(name)) and waiting.goes_on(found):
            return found
        if is_own:
            start()
            break
        if names.take(name, number + 1, Claim(host=socket.gethostname(), pid=os.getpid())):
            _start_as(name, number + 1, start)
            break
    return None


def _is_under_way(claim: Claim) -> bool:
    return bool(claim.pid) and (claim.host != socket.gethostname() or os.path.exists(f"/proc/{claim.pid}"))


def _start_as(name: str, number: int, start: Callable[[], JobDirectory]) -> None:
    try:
        job = start()
    except BaseException:
        with suppress(DaskSlurmError):
            names.update(name, number, Claim())
        raise
    names.update(name, number, Claim(job.cluster, job.id))


def claim(name: str | None, start: Callable[[], JobDirectory], own: JobDirectory | None = None) -> None:
    """For the verbs that always start a cluster."""
    if not name:
        start()
    elif found := obtain(name, start, own):
        fix = f"use it with `daskslurm run {name} -- COMMAND`, stop it with `daskslurm down {name}`, or pass another"
        raise UsageError(f"the name {name} belongs to the live cluster of job {found.job.id}", fix)
