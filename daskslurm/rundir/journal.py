"""The journal of a run: totals by task name, node and interval, stored as lines of JSON.

The first line has the format. A field may be added with a default; any other change needs a new format.
"""

import dataclasses
import functools
import heapq
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from daskslurm.rundir import store
from daskslurm.rundir.records import FORMAT

T = TypeVar("T")
OTHER = "(other)"  # This name stands for those that there is no room for.
BACKLOG_TOPIC = "daskslurm-backlog"  # Under it, a client logs how many tasks of a name it has yet to submit.
MOST_NAMES, MOST_ERRORS, MOST_JOBS, MOST_INTERVALS = 100, 20, 500, 100


def _merged_by(combine: Callable[[Any, Any], Any], default: Any = 0) -> Any:
    """Declare a field that is not added up when two intervals are merged."""
    return field(default=default, metadata={"combine": combine})


def _later(_: T, later: T) -> T:
    return later


@dataclass(slots=True)
class TaskTotals:
    done: int = 0
    failed: int = 0
    seconds: float = 0  # with those of tasks that still run
    longest: float = _merged_by(max)
    finished: float = 0  # the seconds of those that have finished


@dataclass(slots=True)
class NodeTotals:
    """Times are the seconds of all threads, added up."""

    threads: float = 0  # that its workers had
    busy: float = 0  # in tasks
    actors: float = 0  # for which actors held them
    cpu: float = 0
    working: float = 0  # on a CPU or a GPU, or in the kernel's queue for a CPU
    gpus: float = 0  # whose use is known
    gpu_busy: float = 0
    memory: int = _merged_by(max)  # the bytes that its workers hold
    limit: int = _merged_by(max)
    spilled: int = 0  # the bytes written
    on_disk: int = _merged_by(max)
    compared: int = 0  # the tasks whose times are in `slowness`
    slowness: float = 0  # the sum of the logarithms of their times over the mean time for their names


@dataclass(slots=True)
class Losses:
    """The seconds of threads that ran no task, by what held them up. The first four exclude each other."""

    no_tasks: float = 0
    few_tasks: float = 0
    stragglers: float = 0
    scheduler: float = 0
    spilling: float = 0  # with pauses for memory
    fetching: float = 0
    shuffling: float = 0  # This is inside tasks, which wait for a shuffle's buffers.
    restarts: float = 0  # with the work that was lost


@dataclass(slots=True)
class Error:
    """The failures of tasks of one name with similar exceptions. The latest one is kept as the example."""

    task: str = _merged_by(_later, OTHER)
    key: str = _merged_by(_later, "")
    exception: str = _merged_by(_later, "")
    node: str = _merged_by(_later, "")
    count: int = 0


@dataclass(slots=True)
class Running:
    key: str
    node: str
    seconds: float


@dataclass(slots=True)
class Interval:
    """What happened between two times, which are in seconds since the run began."""

    start: float = _merged_by(min)
    end: float = _merged_by(max)
    cores: float = 0  # the core-seconds that the cluster's jobs held
    gpus: float = 0
    served: float = 0  # the seconds in which there was a worker
    lost: Losses = field(default_factory=Losses)
    straggler: str = _merged_by(lambda earlier, later: later or earlier, "")  # the task's name
    memory_deaths: int = 0
    clients: int = 0  # that connected
    scheduler_memory: int = _merged_by(max)
    program_memory: int = _merged_by(max)  # of the largest program that a task has run to its end
    tasks: dict[str, TaskTotals] = field(default_factory=dict)
    nodes: dict[str, NodeTotals] = field(default_factory=dict)
    errors: dict[str, Error] = field(default_factory=dict)  # by what makes them similar, the latest last
    jobs: dict[str, tuple[float, float]] = field(default_factory=dict)  # when each further job was first and last there
    # These two are the state at the end.
    left: dict[str, int] = field(default_factory=dict, metadata={"combine": _later})
    running: tuple[Running, ...] = _merged_by(_later, ())  # the longest

    def of_nodes(self, name: str) -> float:
        return sum(getattr(node, name) for node in self.nodes.values())

    def of_tasks(self, name: str) -> float:
        return sum(getattr(task, name) for task in self.tasks.values())


@functools.cache
def _rules(kind: type) -> list[tuple[str, Callable[[Any, Any], Any]]]:
    special: dict[str, Callable[[Any, Any], Any]] = {"lost": add, "jobs": _join_spans}
    special |= dict.fromkeys(["tasks", "nodes", "errors"], _add_by_name)
    usual = {one.name: one.metadata.get("combine", _add_rounded) for one in dataclasses.fields(kind)}
    return list((usual | special if kind is Interval else usual).items())


def _add_rounded(earlier: float, later: float) -> float:
    return round(earlier + later, 4)


def add(earlier: T, later: T) -> T:
    """Return the two totals as one. Neither is changed, since another thread may be writing it."""
    kind: type = type(earlier)
    return kind(*(combine(getattr(earlier, name), getattr(later, name)) for name, combine in _rules(kind)))  # type: ignore[no-any-return]


def _add_by_name(earlier: Mapping[str, T], later: Mapping[str, T]) -> dict[str, T]:
    kept = {name: one for name, one in earlier.items() if name not in later}
    return kept | {name: add(earlier[name], one) if name in earlier else one for name, one in later.items()}


def _join_spans(
    earlier: dict[str, tuple[float, float]], later: dict[str, tuple[float, float]]
) -> dict[str, tuple[float, float]]:
    spans = earlier | {job: (earlier.get(job, span)[0], span[1]) for job, span in later.items()}
    return dict(heapq.nlargest(MOST_JOBS, spans.items(), key=lambda item: item[1][1] - item[1][0]))


def largest(by_name: dict[str, T], most: int, size: Callable[[T], Any], join: Callable[[T, T], T]) -> dict[str, T]:
    """Keep the largest values in their order, and join the rest under `OTHER`."""
    if len(by_name) <= most:
        return by_name
    kept = set(heapq.nlargest(most - 1, by_name.keys() - {OTHER}, key=lambda name: (size(by_name[name]), name)))
    rest = functools.reduce(join, (one for name, one in by_name.items() if name not in kept))
    return {OTHER: rest} | {name: one for name, one in by_name.items() if name in kept}


def bounded(interval: Interval) -> Interval:
    """Return the interval with a limited number of names."""
    recency = {id(error): index for index, error in enumerate(interval.errors.values())}
    errors = largest(interval.errors, MOST_ERRORS, lambda one: (one.count, recency[id(one)]), add)
    if OTHER in errors:
        errors = errors | {OTHER: Error(OTHER, exception="various exceptions", count=errors[OTHER].count)}
    return dataclasses.replace(
        interval,
        tasks=largest(interval.tasks, MOST_NAMES, lambda one: (one.failed > 0, one.seconds), add),
        left=largest(interval.left, MOST_NAMES, int, operator.add),
        errors=errors,
    )


def merge(intervals: Iterable[Interval]) -> Interval:
    """Return consecutive intervals as one."""
    return functools.reduce(lambda earlier, later: bounded(add(earlier, later)), list(intervals) or [Interval()])


def compact(intervals: Sequence[Interval]) -> list[Interval]:
    """Merge neighbours, so that at most two thirds of `MOST_INTERVALS` are left, and they are of similar lengths."""
    longest = (intervals[-1].end - intervals[0].start) / (MOST_INTERVALS // 3)
    merged = [intervals[0]]
    for interval in intervals[1:]:
        if interval.end - merged[-1].start <= longest:
            merged[-1] = merge([merged[-1], interval])
        else:
            merged.append(interval)
    return merged


def write(path: Path, intervals: Sequence[Interval]) -> None:
    lines = [msgspec.json.encode(one) for one in ({"format": FORMAT}, *intervals)]
    store.write_whole(path, b"\n".join([*lines, b""]), durable=True)


def append(path: Path, interval: Interval) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb") as file:
        file.write(msgspec.json.encode(interval) + b"\n")
        file.flush()
        os.fsync(file.fileno())  # Otherwise it would die with its node.


def read(path: Path) -> list[Interval]:
    """Return the intervals before the first line that is cut short or damaged, or none if there is no journal."""
    first, *lines = (store.read_bytes(path) or b"").split(b"\n")
    intervals = []
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        store.check_format(path, msgspec.json.decode(first)["format"])
        for line in lines[:-1]:
            intervals.append(msgspec.json.decode(line, type=Interval))
    return intervals
