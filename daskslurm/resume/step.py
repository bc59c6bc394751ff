"""One call of `map` or `to_zarr`: it collects its futures, stores their results, and stops near the time limit."""

import asyncio
import functools
import heapq
import itertools
import math
import os
import queue
import sys
import time
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import dask
import distributed
from dask.typing import Key
from distributed import Client

import daskslurm
from daskslurm import text
from daskslurm.errors import DaskSlurmError, Status, UsageError
from daskslurm.report.progress_line import ProgressLine
from daskslurm.resume import graphs
from daskslurm.resume.store import Store
from daskslurm.rundir import paths
from daskslurm.rundir.records import Notice

_CHECK_EVERY, _STORE_EVERY = 0.1, 1.0
_UNKNOWN_GRACE = 30.0  # A signal or a pre-emption does not say how much time is left.
_stored_by_this_process = 0


class Unfinished(SystemExit):
    """The job is about to end, and work is left for the next run. Uncaught, it exits with status 99.

    `done` and `left` count the items or the chunks. It is a `SystemExit`, so `except Exception` lets it pass.

    Example:
        ```python
        try:
            results = resume.map(simulate, seeds, store="sweep")
        except resume.Unfinished as stop:
            notify(f"{stop.left} to go")
            raise
        ```
    """

    def __init__(self, message: str, done: int = 0, left: int = 0) -> None:
        super().__init__(message)
        self.code, self.done, self.left = int(Status.REQUEUE), done, left


def say(line: str) -> None:
    print(f"daskslurm: {line}", file=sys.stderr, flush=True)


def is_ending() -> bool:
    """Return `daskslurm.ending()`, but look at its file at most once a second."""
    return _is_ending_at(int(time.monotonic()))


@functools.lru_cache(1)
def _is_ending_at(_: int) -> bool:
    return daskslurm.ending()


@contextmanager
def connected(client: Client | None) -> Iterator[Client]:
    """Yield the given client, the current one, or for this step a new one of the job's cluster."""
    with suppress(ValueError):
        client = client or distributed.get_client()
    if client and client.asynchronous:
        raise UsageError("resume cannot use an asynchronous client", "pass client=Client(address)")
    if client:
        yield client
    elif dask.config.get("scheduler-address", None):
        with Client() as own:
            yield own
    else:
        raise UsageError("there is no Dask client", "make one first, as with client = Client()")


class Step:
    """The state of one call. It knows each task by an item's key or a chunk's position."""

    def __init__(self, store: Store, name: str, noun: str, done: int, total: int) -> None:
        self.pending: dict[Hashable, Any] = {}
        self.failures: dict[Any, BaseException] = {}
        self.graph: Mapping[Any, Any] = {}  # of the futures, if they have dependencies
        self.is_stopping = False
        self._store, self._name, self._noun, self._done, self._total = store, name, noun, done, total
        self._outcomes: queue.SimpleQueue[tuple[Hashable, Any, BaseException | None]] = queue.SimpleQueue()
        self._unfetched: dict[Hashable, Any] = {}
        self._unstored: list[Any] = []
        self._stored_at, self._give_up_at = time.monotonic(), math.inf
        self._progress = ProgressLine(in_place=True)

    def __str__(self) -> str:
        failed = f", {len(self.failures):,} failed" if self.failures else ""
        return f"{self._name}: {self._done:,} of {self._total:,} {self._noun}s are done{failed}"

    def watch(self, futures: Mapping[Any, Any]) -> None:
        self.pending |= futures
        self._unfetched |= futures

    async def _fetch(self, futures: Mapping[Any, Any]) -> None:
        """Await each result by itself, so that one that was lost does not hold up the rest. Dask sends one request."""

        async def fetch(task: Hashable, future: Any) -> None:
            try:
                self._outcomes.put((task, await future, None))
            except BaseException as error:
                self._outcomes.put((task, None, error))

        await asyncio.gather(*itertools.starmap(fetch, futures.items()))

    def collect(self, client: Client, to_entry: Callable[[Any, Any], Any]) -> None:
        """Wait a moment for results, and store them every second. `to_entry` returns None for one to drop."""
        assert client.loop
        if finished := [task for task, future in self._unfetched.items() if future.done()]:
            client.loop.add_callback(self._fetch, {task: self._unfetched.pop(task) for task in finished})
        time.sleep(_CHECK_EVERY)
        while not self._outcomes.empty():
            task, result, error = self._outcomes.get()
            if not (future := self.pending.pop(task, None)):
                continue
            if error and future.cancelled():
                raise _lost_cluster(self, text.exception(error))
            if error:
                self.failures[task] = error
            elif (entry := to_entry(task, result)) is not None:
                self._unstored.append(entry)
        if time.monotonic() > self._stored_at + _STORE_EVERY:
            self._store_results()
        if self.pending and client.status not in ("running", "connecting"):
            raise _lost_cluster(self, f"its client is {client.status}")
        self.is_stopping |= is_ending()
        if self.is_stopping and self._give_up_at == math.inf:
            self._give_up_at = time.monotonic() + _seconds_to_wait()
            self._withdraw_unstarted(client)
        if time.monotonic() > self._give_up_at:
            self.pending.clear()

    def _withdraw_unstarted(self, client: Client) -> None:
        keys = [future.key for future in self.pending.values()]
        unstarted = graphs.not_begun(self.graph, keys, client.run_on_scheduler(_started_keys))
        for task, future in list(self.pending.items()):
            if future.key in unstarted and not future.done():
                self._unfetched.pop(task, None)
                self.pending.pop(task).release()

    def _store_results(self) -> None:
        global _stored_by_this_process
        entries, self._unstored, self._stored_at = self._unstored, [], time.monotonic()
        if entries:
            self._store.log(entries)
        self._done += len(entries)
        _stored_by_this_process += len(entries)
        self._progress.show(str(self))

    @contextmanager
    def running(self) -> Iterator[None]:
        """However the block ends, store what has come and let go of the other tasks."""
        self.is_stopping = is_ending()
        try:
            yield
        finally:
            for future in self.pending.values():
                future.release()
            self._store_results()
            self._progress.close()

    def raise_if_incomplete(self, describe: Callable[[Any], str]) -> None:
        left = self._total - self._done
        if left > len(self.failures) and _stored_by_this_process:
            say(message := f"{self}; the job is about to end, so {left:,} are left for the next run")
            raise Unfinished(message, self._done, left)
        if self.failures:
            task, error = next(iter(self.failures.items()))
            lines = "".join(traceback.format_exception(error)).rstrip()
            cause = f"{self}; the next run does only those that are not done. The first to fail was {describe(task)}:"
            raise DaskSlurmError(f"{cause}\n{lines}") from None
        if left:
            cause = f"{self}; the job is about to end and this run has stored nothing, so another would do no better"
            raise DaskSlurmError(cause, f"ask for more --time, or make each {self._noun} shorter")


def _started_keys(dask_scheduler: distributed.Scheduler) -> set[Key]:
    """Return the keys that run or are in memory. A worker may have been given many more tasks than it has threads."""
    started: set[Key] = set()
    for worker in dask_scheduler.workers.values():
        # `executing` is as old as the last heartbeat. Since then, the worker has started its tasks by their priority.
        first = heapq.nsmallest(worker.nthreads, worker.processing, key=lambda task: task.priority or ())
        started.update(task.key for task in (*worker.has_what, *worker.executing, *first))
    return started


def _lost_cluster(step: Step, why: str) -> DaskSlurmError:
    return DaskSlurmError(f"{step}, and the cluster has stopped working on the rest ({why})", "run it again")


def _seconds_to_wait() -> float:
    """Return how long running tasks may go on. The rest of the time is for stopping and requeuing the job."""
    run = os.environ.get(paths.RUN_VARIABLE)
    with suppress(DaskSlurmError, OSError):
        if run and (notice := paths.RunDirectory(Path(run)).read(Notice)) and notice.seconds is not None:
            return 2 / 3 * notice.seconds - max(0, time.time() - Path(run, Notice.FILE).stat().st_mtime)
    return 2 / 3 * _UNKNOWN_GRACE


def warn_if_unstable(name: str, unstable: set[str]) -> None:
    if unstable:
        cause = f"{name} uses {' and '.join(sorted(unstable))}, so another run will not recognise this one"
        say(f"warning: {cause}; give each generator a seed, and pass values in place of such futures")
