"""Tells a notebook that its cluster is about to end, and then that it has.

It reads the run directory, since Slurm's SIGTERM leaves a scheduler no time to say anything.
"""

import asyncio
import atexit
import contextvars
import functools
import itertools
import logging
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from distributed import Client

from daskslurm import compat, polling, text
from daskslurm.client import no_cluster
from daskslurm.compat import Feature
from daskslurm.errors import DaskSlurmError, Status
from daskslurm.rundir import paths
from daskslurm.rundir.paths import JobDirectory, RunDirectory
from daskslurm.rundir.records import Notice, Outcome, Ready
from daskslurm.slurm import commands, job

_EVERY = 0.5
_FIRST_CLIENT_TIMEOUT = 30.0  # to finish connecting
_OUTCOME_TIMEOUT = 10.0  # after Slurm has ended the job; the record says more than its state
_RECORD_TIMEOUT = 600.0
_EXIT_TIMEOUT = _CLOSE_TIMEOUT = 5.0
_watches: dict[str, "Watch"] = {}
_lock = threading.Lock()
_exiting = threading.Event()


class _LatestCell:
    """The context of the latest notebook cell. Without it, a thread's warning would often show under no cell."""

    def __init__(self) -> None:
        self.context = contextvars.copy_context()
        if shell := sys.modules.get("IPython") and sys.modules["IPython"].get_ipython():
            shell.events.register("pre_run_cell", self._begins)

    def _begins(self, request: Any) -> None:
        if request.store_history:  # Otherwise an extension is running code of its own.
            self.context = contextvars.copy_context()


_latest_cell = functools.cache(_LatestCell)


def warn(message: str) -> None:
    _latest_cell().context.copy().run(warnings.warn_explicit, message, UserWarning, "daskslurm", 0)


def open_clients() -> list[Client]:
    if compat.missing(Feature.OPEN_CLIENTS):
        return []
    while True:
        with suppress(RuntimeError):  # Another thread has just made one.
            return [client for client in Client._instances if client.status in ("running", "connecting")]


def watch(address: str, run: RunDirectory | None = None, listener: object = None) -> "Watch":
    """Watch the cluster for as long as a client of that address is open, or `listener` is among its listeners."""
    with _lock:
        _latest_cell()
        if not (found := _watches.get(address)) or (run and found.run not in (None, run)):
            found = _watches[address] = Watch(address, run)
        found.run = found.run or run
        found.wanted_at = time.monotonic()
        if listener is not None:
            found.listeners.add(listener)
        return found


def is_connected(address: str) -> bool:
    """Return whether an open `Cluster` or client of this process still reaches that scheduler."""
    if not (found := _watches.get(address)) or found.ended:
        return False
    return any(one.status == "running" for one in found.clients()) or bool(found.listeners and not found.unreachable)


class Watch:
    def __init__(self, address: str, run: RunDirectory | None) -> None:
        if warning := compat.warning(Feature.OPEN_CLIENTS, "clients are not told that their cluster ends"):
            warn(warning)
        self.run = run
        self.listeners: weakref.WeakSet[object] = weakref.WeakSet()
        self.wanted_at = time.monotonic()
        self.unreachable = False  # A listener sets this.
        self.ended = False
        self._address = address
        self._notice = Notice()
        self._reconnecting: list[Client] = []
        self._questions, self._next_question = polling.pauses(first=2, longest=60), 0.0
        self._end_from_slurm: tuple[str, float] | None = None
        self.thread = threading.Thread(target=self._work, name="daskslurm-watch", daemon=True)
        self.thread.start()

    def clients(self) -> list[Client]:
        return [one for one in open_clients() if getattr(one.scheduler, "address", None) == self._address]

    def forbid_local_compute(self, cause: str, clients: list[Client] | None = None) -> None:
        no_cluster.forbid_local_compute(clients or self.clients(), cause)

    def _work(self) -> None:
        self.run = self.run or self._find_run()
        while self.run and not self.ended and not _exiting.wait(_EVERY):
            clients = self.clients()
            if clients or self.listeners or self._reconnecting:
                with suppress(DaskSlurmError, UserWarning):  # A record may be bad, or a filter make warnings errors.
                    self._check(self.run, clients)
            elif self._unregister():
                return
        self._unregister(at_once=True)

    def _find_run(self) -> RunDirectory | None:
        """Wait for the run's record. A client may connect before the cluster is ready, and so before there is one."""
        deadline = time.monotonic() + _RECORD_TIMEOUT
        for pause in polling.pauses(first=1, longest=60):
            if run := self.run or _run_at(self._address):
                return run
            if _exiting.wait(pause) or time.monotonic() > deadline or not (self.clients() or self.listeners):
                break
        return self.run

    def _unregister(self, at_once: bool = False) -> bool:
        with _lock:
            if not at_once and time.monotonic() < self.wanted_at + _FIRST_CLIENT_TIMEOUT:
                return False
            if _watches.get(self._address) is self:
                del _watches[self._address]
            return True

    def _check(self, run: RunDirectory, clients: list[Client]) -> None:
        gave_up = any(client.status == "closed" for client in self._reconnecting)
        if any(client.status == "running" for client in self._reconnecting):
            no_cluster.allow_compute()
        # A client's status is "connecting" during its first connection too, but it has no such task yet.
        connecting = [client for client in clients if client.status == "connecting"]
        self._reconnecting = [client for client in connecting if client._handle_report_task]
        if cause := self._why_ended(run, in_doubt=self.unreachable or bool(connecting)):
            self.forbid_local_compute(cause)
            self.ended = True
            with _closing(clients):
                warn(cause + _what_compute_does())
        elif gave_up:
            warn(f"the connection to the cluster of job {run.job.id} is lost{_what_compute_does()}")
        elif self._reconnecting:  # A client that gives up closes by itself.
            self.forbid_local_compute(f"the connection to the cluster of job {run.job.id} is lost", self._reconnecting)
        elif (notice := run.read(Notice) or Notice()) != self._notice:
            self._notice = notice
            if notice.what:
                warn(_in_words(notice, run))

    def _why_ended(self, run: RunDirectory, in_doubt: bool) -> str:
        if outcome := run.read(Outcome):
            return _cause(outcome, run)
        if self._end_from_slurm:
            return self._end_from_slurm[0] if time.monotonic() > self._end_from_slurm[1] else ""
        if in_doubt and time.monotonic() > self._next_question and not run.job.is_local:
            self._next_question = time.monotonic() + next(self._questions)
            if commands.available("scontrol") and not ((seen := job.describe(run.job.full_id)) and seen.holds_nodes):
                state = seen.state if seen else "no longer known to Slurm"
                how = "was cancelled" if state == "CANCELLED" else f"has ended ({state})"
                self._end_from_slurm = f"job {run.job.id} {how}", time.monotonic() + _OUTCOME_TIMEOUT
        return ""


@contextmanager
def _closing(clients: list[Client]) -> Iterator[None]:
    """Close the clients, which would try for half a minute to reconnect, and hide Dask's tracebacks about that."""

    def is_news(record: logging.LogRecord) -> bool:
        cut_short = record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError)
        return not (cut_short or record.funcName == "_reconnect")

    logger = logging.getLogger("distributed.client")
    logger.addFilter(is_news)
    for client in clients:
        with suppress(RuntimeError):  # Its loop has ended.
            if client.loop:
                client.loop.add_callback(client.close)
    try:
        yield
    finally:
        for _ in polling.poll(_CLOSE_TIMEOUT, longest=0.05):
            if not any(client.scheduler for client in clients):
                break
        logger.removeFilter(is_news)


def _in_words(notice: Notice, run: RunDirectory) -> str:
    when = ""
    if notice.seconds is not None:
        with suppress(OSError):
            age = max(0, time.time() - (run.path / Notice.FILE).stat().st_mtime)
            when = f" in {text.duration(max(0, round(notice.seconds - age)))}"
    return f"job {run.job.id} {notice.what}{when}; {notice.fix or 'save what you need from its workers'}"


def _cause(outcome: Outcome, run: RunDirectory) -> str:
    if outcome.failures:
        return f"job {run.job.id} has failed: {outcome.reason} (logs in {text.path(run.path)})"
    if outcome.status == Status.CANCELLED:
        return f"job {run.job.id} was {outcome.reason}"
    return f"the cluster of job {run.job.id} has ended: {outcome.reason}"


def _what_compute_does() -> str:
    return "; compute() raises an error until another client is made" if no_cluster.is_forbidden() else ""


def _run_at(address: str) -> RunDirectory | None:
    """Look at each Slurm cluster's newest jobs first. With a fixed port, runs that have ended had the same address."""
    by_cluster = [JobDirectory.newest_first(cluster) for cluster in (*paths.cluster_names(), paths.LOCAL)]
    for directory in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*by_cluster))):
        for run in reversed(directory.runs()):
            with suppress(DaskSlurmError):
                if (ready := run.read(Ready)) and ready.address == address and not run.read(Outcome):
                    return run
    return None


@atexit.register
def _finish() -> None:
    """Let a script that has died of its cluster's end get the cause, and then stop all watches."""
    deadline = time.monotonic() + _EXIT_TIMEOUT
    for one in list(_watches.values()):
        if any(client.status == "connecting" for client in one.clients()):
            one.thread.join(max(0, deadline - time.monotonic()))
    _exiting.set()
