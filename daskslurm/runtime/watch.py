"""Tells a notebook that its cluster is about to end, and then that it has.

It reads the run directory, since Slurm's SIGTERM leaves a scheduler no time to say anything.
"""

import asyncio
import atexit
import contextvars
import functools
import logging
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from distributed import Client, default_client

from daskslurm import text
from daskslurm.errors import DaskSlurmError, Status
from daskslurm.rundir import paths, store
from daskslurm.rundir.paths import JobDirectory, RunDirectory
from daskslurm.rundir.records import Notice, Outcome, Ready
from daskslurm.runtime import private_names
from daskslurm.runtime.private_names import Use
from daskslurm.slurm import commands, job

_EVERY = 0.5
_FIRST_CLIENT = 30.0  # to finish connecting
_OUTCOME_DEADLINE = 10.0  # after Slurm has ended the job; the record says more than its state
_RECORD_DEADLINE = 600.0
_AT_EXIT = _CLOSE_DEADLINE = 5.0
_watches: dict[str, "Watch"] = {}
_lock = threading.Lock()
_exiting = threading.Event()


class _LatestCell:
    """A kernel shows output under the request that caused it. A thread's would go to the last, often no cell at all."""

    def __init__(self) -> None:
        self.context = contextvars.copy_context()
        if shell := sys.modules.get("IPython") and sys.modules["IPython"].get_ipython():
            shell.events.register("pre_run_cell", self._begins)

    def _begins(self, request: Any) -> None:
        if request.store_history:  # or an extension is running code of its own
            self.context = contextvars.copy_context()


_latest_cell = functools.cache(_LatestCell)


def warn(message: str) -> None:
    _latest_cell().context.copy().run(warnings.warn_explicit, message, UserWarning, "daskslurm", 0)


def open_clients() -> list[Client]:
    if private_names.missing(Use.OPEN_CLIENTS):
        return []
    while True:
        with suppress(RuntimeError):  # another thread has just made one
            return [client for client in Client._instances if client.status in ("running", "connecting")]


def watch(address: str, run: RunDirectory | None = None, listener: object = None) -> "Watch":
    """For as long as a client of that address is open, or `listener` is one of the watch's `listeners`."""
    with _lock:
        _latest_cell()
        if not (found := _watches.get(address)) or (run and found.run not in (None, run)):
            found = _watches[address] = Watch(address, run)
        found.run = found.run or run
        found.wanted_at = time.monotonic()
        if listener is not None:
            found.listeners.add(listener)
        return found


class Watch:
    def __init__(self, address: str, run: RunDirectory | None) -> None:
        if warning := private_names.warning(Use.OPEN_CLIENTS, "clients are not told that their cluster ends"):
            warn(warning)
        self.run = run
        self.listeners: weakref.WeakSet[object] = weakref.WeakSet()
        self.wanted_at = time.monotonic()
        self.unreachable = False  # says a listener
        self.ended = False
        self._address = address
        self._notice = Notice()
        self._reconnecting: list[Client] = []
        self._questions, self._next_question = store.pauses(first=2, longest=60), 0.0
        self._slurms_word: tuple[str, float] | None = None
        self.thread = threading.Thread(target=self._work, name="daskslurm-watch", daemon=True)
        self.thread.start()

    def clients(self) -> list[Client]:
        return [one for one in open_clients() if getattr(one.scheduler, "address", None) == self._address]

    def _work(self) -> None:
        self.run = self.run or self._find_run()
        while self.run and not self.ended and not _exiting.wait(_EVERY):
            clients = self.clients()
            if clients or self.listeners or self._reconnecting:
                with suppress(DaskSlurmError, UserWarning):  # a bad record, or a filter that makes warnings errors
                    self._look(self.run, clients)
            elif self._retire():
                return
        self._retire(at_once=True)

    def _find_run(self) -> RunDirectory | None:
        """A client may connect before the cluster is ready, and so before there is a record of its address."""
        give_up = time.monotonic() + _RECORD_DEADLINE
        for pause in store.pauses(first=1, longest=60):
            if run := self.run or _run_at(self._address):
                return run
            if _exiting.wait(pause) or time.monotonic() > give_up or not (self.clients() or self.listeners):
                break
        return self.run

    def _retire(self, at_once: bool = False) -> bool:
        with _lock:
            if not at_once and time.monotonic() < self.wanted_at + _FIRST_CLIENT:
                return False
            if _watches.get(self._address) is self:
                del _watches[self._address]
            return True

    def _look(self, run: RunDirectory, clients: list[Client]) -> None:
        gave_up = any(client.status == "closed" for client in self._reconnecting)
        self._reconnecting = [client for client in clients if client.status == "connecting"]
        if cause := self._why_ended(run, in_doubt=self.unreachable or bool(self._reconnecting)):
            self.ended, message = True, cause + _where_compute_runs(clients)
            with _closing(clients):
                warn(message)
        elif gave_up:
            warn(f"the connection to the cluster of job {run.job.id} is lost{_where_compute_runs([])}")
        elif (notice := notice_of(run)) != self._notice:
            self._notice = notice
            if notice.what:
                warn(_in_words(notice, run))

    def _why_ended(self, run: RunDirectory, in_doubt: bool) -> str:
        if outcome := run.read(Outcome):
            return _cause(outcome, run)
        if self._slurms_word:
            return self._slurms_word[0] if time.monotonic() > self._slurms_word[1] else ""
        if in_doubt and time.monotonic() > self._next_question and not run.job.is_local:
            self._next_question = time.monotonic() + next(self._questions)
            if commands.available("scontrol") and not ((seen := job.describe(run.job.full_id)) and seen.holds_nodes):
                state = seen.state if seen else "no longer known to Slurm"
                how = "was cancelled" if state == "CANCELLED" else f"has ended ({state})"
                self._slurms_word = f"job {run.job.id} {how}", time.monotonic() + _OUTCOME_DEADLINE
        return ""


@contextmanager
def _closing(clients: list[Client]) -> Iterator[None]:
    """Or each would try for half a minute to connect again. Dask logs a traceback when that is cut short."""

    def is_news(record: logging.LogRecord) -> bool:
        cut_short = record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError)
        return not (cut_short or record.funcName == "_reconnect")

    logger = logging.getLogger("distributed.client")
    logger.addFilter(is_news)
    for client in clients:
        with suppress(RuntimeError):  # its loop has ended
            if client.loop:
                client.loop.add_callback(client.close)
    try:
        yield
    finally:
        give_up = time.monotonic() + _CLOSE_DEADLINE
        while any(client.scheduler for client in clients) and time.monotonic() < give_up:
            time.sleep(0.05)
        logger.removeFilter(is_news)


def notice_of(run: RunDirectory) -> Notice:
    """The first release left only the flag."""
    return run.read(Notice) or (Notice("is near its end") if run.ending_flag.exists() else Notice())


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


def _where_compute_runs(closing: list[Client]) -> str:
    with suppress(ValueError):
        if (default := default_client()) not in closing and default.status == "running":
            return ""
    return "; compute() now runs on this machine, until a client of another cluster is made"


def _run_at(address: str) -> RunDirectory | None:
    """With a fixed port, runs that have ended had the same address."""
    jobs = [one for cluster in (*paths.cluster_names(), paths.LOCAL) for one in JobDirectory.all(cluster)]
    for directory in sorted(jobs, key=JobDirectory.changed, reverse=True):
        for run in reversed(directory.runs()):
            with suppress(DaskSlurmError):
                if (ready := run.read(Ready)) and ready.address == address and not run.read(Outcome):
                    return run
    return None


@atexit.register
def _finish() -> None:
    """A script that has died of its cluster's end still gets the cause. Clusters closed from here on need no word."""
    give_up = time.monotonic() + _AT_EXIT
    for one in list(_watches.values()):
        if any(client.status == "connecting" for client in one.clients()):
            one.thread.join(max(0, give_up - time.monotonic()))
    _exiting.set()
