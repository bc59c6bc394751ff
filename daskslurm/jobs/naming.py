"""One live cluster for each name and held job, however many processes ask at once."""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from daskslurm import polling
from daskslurm.errors import DaskSlurmError, UsageError
from daskslurm.jobs import control, lookup, waiting
from daskslurm.jobs.status import ClusterStatus, State
from daskslurm.protocol.hellos import Ping
from daskslurm.rundir import names
from daskslurm.rundir.paths import JobDirectory
from daskslurm.rundir.records import Claim, Outcome, Request

# Another process gets this long to submit its job, and is then taken for dead.
_CLAIM_TIMEOUT = 180.0


def obtain(name: str, start: Callable[[], JobDirectory], own: JobDirectory | None = None) -> ClusterStatus | None:
    """Return the live cluster of that name, or else call `start` and give the name to its job.

    `own` is the job that this process starts a cluster in, which may have got the name when it was submitted.
    """
    for number, claim in _settled_claims(name):
        if own and (claim.cluster, claim.job) == (own.cluster, own.id):
            if found := _serving_in(own, name):
                return found
            start()
            break
        if claim.job and (found := lookup.holder(name)) and waiting.stays_live(found):
            return found
        if _take(name, number + 1):
            _start_as(name, number + 1, start)
            break
    return None


@contextmanager
def locked(job: JobDirectory) -> Iterator[None]:
    """Let one process at a time look for a held job's cluster, and start it."""
    key = f"_{job.cluster}-{job.id}"  # No cluster's name begins with an underscore.
    number = next(number + 1 for number, _ in _settled_claims(key) if _take(key, number + 1))
    try:
        yield
    finally:
        with suppress(DaskSlurmError):
            names.update(key, number, Claim())


def _settled_claims(name: str) -> Iterator[tuple[int, Claim]]:
    """Yield the latest claim, each time that no process is starting a cluster under it."""
    awaited, deadline = 0, 0.0
    for _ in polling.poll(first=0.05, longest=0.5):
        number, claim = names.latest(name)
        if number != awaited:
            awaited, deadline = number, time.monotonic() + _CLAIM_TIMEOUT
        if not _is_under_way(claim) or time.monotonic() > deadline:
            yield number, claim


def _take(name: str, number: int) -> bool:
    return names.take(name, number, Claim(host=socket.gethostname(), pid=os.getpid()))


def _serving_in(job: JobDirectory, name: str) -> ClusterStatus | None:
    """Return the job's cluster of that name if its head answers. A killed one has left no record of its end."""
    for run in job.runs():
        with suppress(DaskSlurmError):
            request = None if run.read(Outcome) else run.read(Request)
            answer = request and request.settings.get("name") == name and control.ask(run, Ping)
            if answer and not answer.stopping:
                return ClusterStatus(job, State.RUNNING, run=run)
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
    """Start a cluster under that name, and raise if a live one has it."""
    if not name:
        start()
    elif found := obtain(name, start, own):
        fix = f"use it with `daskslurm run {name} -- COMMAND`, stop it with `daskslurm down {name}`, or pass another"
        raise UsageError(f"the name {name} belongs to the live cluster of job {found.job.id}", fix)
