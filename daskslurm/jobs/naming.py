"""One live cluster for each name and held job, however many processes ask at once."""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from daskslurm.errors import DaskSlurmError, UsageError
from daskslurm.jobs import control, lookup, waiting
from daskslurm.jobs.lookup import JobStatus
from daskslurm.protocol.hellos import Ping
from daskslurm.rundir import names, store
from daskslurm.rundir.paths import JobDirectory
from daskslurm.rundir.records import Claim, Outcome, Request

# For another process to submit its job. After that it is taken for dead.
_PATIENCE = 180.0


def obtain(name: str, start: Callable[[], JobDirectory], own: JobDirectory | None = None) -> JobStatus | None:
    """Return the live cluster of that name, or else call `start` and give the name to its job.

    `own` is the job that this process starts a cluster in, which may have got the name when it was submitted.
    """
    for number, claim in _settled_claims(name):
        if own and (claim.cluster, claim.job) == (own.cluster, own.id):
            if found := _serving_in(own, name):
                return found
            start()
            break
        if claim.job and (found := lookup.holder(name)) and waiting.goes_on(found):
            return found
        if _take(name, number + 1):
            _start_as(name, number + 1, start)
            break
    return None


@contextmanager
def turn_in(job: JobDirectory) -> Iterator[None]:
    """One process at a time looks for a held job's cluster, and starts it."""
    key = f"_{job.cluster}-{job.id}"  # no name begins so
    number = next(number + 1 for number, _ in _settled_claims(key) if _take(key, number + 1))
    try:
        yield
    finally:
        with suppress(DaskSlurmError):
            names.update(key, number, Claim())


def _settled_claims(name: str) -> Iterator[tuple[int, Claim]]:
    """Endless: the latest claim, each time that no process is starting a cluster under it."""
    awaited, give_up = 0, 0.0
    for pause in store.pauses(first=0.05, longest=0.5):
        number, claim = names.latest(name)
        if number != awaited:
            awaited, give_up = number, time.monotonic() + _PATIENCE
        if not _is_under_way(claim) or time.monotonic() > give_up:
            yield number, claim
        time.sleep(pause)


def _take(name: str, number: int) -> bool:
    return names.take(name, number, Claim(host=socket.gethostname(), pid=os.getpid()))


def _serving_in(job: JobDirectory, name: str) -> JobStatus | None:
    """Only an answer counts: a run that was killed has left no record of its end, and must not block the next."""
    for run in job.runs():
        with suppress(DaskSlurmError):
            request = None if run.read(Outcome) else run.read(Request)
            answer = request and request.settings.get("name") == name and control.ask(run, Ping)
            if answer and not answer.stopping:
                return JobStatus(job, lookup.RUNNING, run=run)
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
