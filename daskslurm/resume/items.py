"""`resume.map`: a function's results for many items, each computed once."""

import builtins
import itertools
import os
import pickle
import reprlib
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sized
from pathlib import Path
from typing import Any, TypeVar

from dask.utils import funcname
from distributed import Client, KilledWorker

from daskslurm import text
from daskslurm.errors import DaskSlurmError, UsageError
from daskslurm.resume import results, step
from daskslurm.resume.identity import Describer, hashed
from daskslurm.resume.results import NotStored, RunItem, Stored
from daskslurm.resume.step import Step
from daskslurm.resume.store import Store, cannot_write
from daskslurm.rundir.journal import BACKLOG_TOPIC

T = TypeVar("T")
Arguments = tuple[Any, ...]
# `adapt` sees only the tasks in flight, so there are many more of those than threads.
_LEAST_IN_FLIGHT, _IN_FLIGHT_A_THREAD = 5000, 8
_BATCH = 500
_COUNT_THREADS_EVERY = 5.0
_MOST_KILLERS = 10  # Each costs several restarts of a worker.
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 200
_BRIEF.maxtuple = 20


def map(
    function: Callable[..., T],
    *iterables: Iterable[Any],
    store: str | os.PathLike[str],
    allow_changes: bool = False,
    client: Client | None = None,
) -> list[T]:
    """Return the function's result for each item, in order. Only those that are not in the store are computed.

    An item that fails does not stop the others. One `DaskSlurmError` at the end tells of all such items.

    Args:
        function: It gets one value from each of the iterables, as with Python's `map`.
        *iterables: The values of each argument. Items with equal values are computed once.
        store: A directory for the results, which the workers must see too. It is created if need be.
        allow_changes: Keep the stored results although the function, or what it uses, has changed.
        client: By default, this is the current client.

    Example:
        ```python
        results = resume.map(simulate, seeds, rates, store="sweep")
        ```
    """
    items, describer = _items(function, iterables), Describer()
    computation = describer.parts_of(function)
    keys = [bytes.fromhex(hashed(describer.describe(arguments))) for arguments in items]
    computation |= describer.module_parts()  # The items may hold objects of further modules.
    path = Path(store).expanduser().absolute()
    step.warn_if_unstable(text.path(store), describer.unstable)
    with Store.opened(path, "resume.map") as opened:
        stored: dict[bytes, Stored] = {key: result for key, _, result in opened.entries()}
        opened.claim(computation, bool(stored), allow_changes)
        by_key = dict(zip(keys, items, strict=True))
        values = _load(path, ((key, stored.pop(key)) for key in by_key if key in stored))
        stored.clear()
        run = Step(opened, text.path(store), "item", len(values), len(by_key))
        step.say(str(run))
        if missing := {key: arguments for key, arguments in by_key.items() if key not in values}:
            with step.connected(client) as client, run.running():
                _Mapping(client, run, RunItem(function, str(path), results.script_classes()), missing, stored).compute()
            run.raise_if_incomplete(lambda key: f"{funcname(function)}{_BRIEF.repr(missing[key])}")
            values |= _load(path, ((key, stored.pop(key)) for key in missing))
    if len(values) < len(by_key):
        cause = f"{text.count(len(by_key) - len(values), 'large result')} did not reach {text.path(path)} whole"
        raise DaskSlurmError(cause, "use a file system that this process and all workers share, and run it again")
    return [values[key] for key in keys]


def _items(function: object, iterables: tuple[Iterable[Any], ...]) -> list[Arguments]:
    if not callable(function) or not iterables or not all(isinstance(one, Iterable) for one in iterables):
        raise UsageError("resume.map takes a function and its items", "write resume.map(function, items, store=...)")
    if len(lengths := {len(one) for one in iterables if isinstance(one, Sized)}) > 1:
        cause = f"the lists of arguments have different lengths: {', '.join(builtins.map(str, sorted(lengths)))}"
        raise UsageError(cause, "give each item one value from each, or use functools.partial for a constant")
    return list(zip(*iterables, strict=False))


def _load(path: Path, stored: Iterable[tuple[bytes, Stored]]) -> dict[bytes, Any]:
    contents = ((key, results.read(path, result)) for key, result in stored)
    try:
        return {key: pickle.loads(content) for key, content in contents if content is not None}
    except (ImportError, AttributeError, TypeError, ValueError, pickle.UnpicklingError) as error:
        cause = f"a result in {text.path(path)} cannot be loaded: {text.exception(error)}"
        raise DaskSlurmError(cause, "restore the class or the package that made it, or use another store") from error


class _Mapping:
    """Keeps a bounded number of the items in flight, and puts their results into `stored`."""

    def __init__(
        self, client: Client, run: Step, task: RunItem, items: dict[bytes, Arguments], stored: dict[bytes, Stored]
    ) -> None:
        self._client, self._run, self._task, self._items, self._stored = client, run, task, items, stored
        self._name = funcname(task.function)
        self._unsubmitted = len(items)
        self._most_in_flight, self._counted_at = _LEAST_IN_FLIGHT, time.monotonic()

    def compute(self) -> None:
        run, keys = self._run, iter(self._items)
        while run.pending or (self._unsubmitted and not run.is_stopping):
            self._feed(keys)
            run.collect(self._client, self._to_entry)
        # Dask blames every task that a dead worker had, so each of those gets a try with the cluster to itself.
        suspects = [key for key, error in run.failures.items() if isinstance(error, KilledWorker)]
        killers = 0
        for key in suspects if len(suspects) > 1 else ():
            if run.is_stopping or killers >= _MOST_KILLERS:
                break
            del run.failures[key]
            self._submit([key])
            while run.pending:
                run.collect(self._client, self._to_entry)
            killers += key in run.failures

    def _feed(self, keys: Iterator[bytes]) -> None:
        if self._run.is_stopping or not self._unsubmitted:
            return
        if time.monotonic() > self._counted_at + _COUNT_THREADS_EVERY:
            threads = self._client.scheduler_info().get("total_threads", 0)
            self._most_in_flight, self._counted_at = (
                max(_LEAST_IN_FLIGHT, _IN_FLIGHT_A_THREAD * threads),
                time.monotonic(),
            )
        while self._unsubmitted and len(self._run.pending) + _BATCH <= self._most_in_flight:
            self._submit(batch := list(itertools.islice(keys, _BATCH)))
            self._unsubmitted -= len(batch)
            if len(self._items) > _LEAST_IN_FLIGHT:  # The job log's estimate of the time left needs this.
                self._client.log_event(BACKLOG_TOPIC, {self._name: self._unsubmitted})

    def _submit(self, keys: list[bytes]) -> None:
        token = uuid.uuid4().hex
        names = [f"{self._name}-{token}-{index}" for index in range(len(keys))]
        columns = zip(*(self._items[key] for key in keys), strict=True)
        futures = self._client.map(self._task, *columns, key=names, pure=False)
        self._run.watch(dict(zip(keys, futures, strict=True)))

    def _to_entry(self, key: bytes, result: Stored | NotStored) -> tuple[bytes, str, Stored] | None:
        if isinstance(result, NotStored):
            if isinstance(result.error, FileNotFoundError):
                cause = f"a worker does not see {text.path(self._task.directory)}, where it must write a large result"
                raise DaskSlurmError(cause, "put the store on a file system that all nodes share")
            if result.error:
                raise cannot_write(Path(self._task.directory), result.error)
            self._run.is_stopping = True
            return None
        self._stored[key] = result
        return key, _BRIEF.repr(self._items[key]), result
