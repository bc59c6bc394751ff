"""The scheduler gathers the journal's totals, and sends them to the head about once a second."""

import ast
import math
import re
import resource
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import distributed
from dask.utils import key_split
from distributed.scheduler import TaskState, TaskStateState, WorkerState

from daskslurm import text
from daskslurm.process import uptime
from daskslurm.rundir import journal
from daskslurm.rundir.journal import Error, Interval, NodeTotals, Running, TaskTotals
from daskslurm.scheduler import idleness
from daskslurm.scheduler.idleness import CpuUse, node_of

_LONGEST_NAME = 80
_MOST_RUNNING, _MOST_MEANS, _MOST_ABSENT = 10, 1000, 1000
_CPU_REPORTS_A_SECOND = 50
_UNFINISHED: tuple[TaskStateState, ...] = ("waiting", "queued", "no-worker", "processing")


class Recorder(distributed.SchedulerPlugin):
    name = "daskslurm-journal"

    def __init__(self, scheduler: distributed.Scheduler) -> None:
        self._scheduler = scheduler
        self._interval = Interval()
        self._sampled_at, self._cpu_time = uptime.now(), time.process_time()
        self._finished: dict[tuple[str, WorkerState], list[float]] = defaultdict(list)  # the times, by task name
        self._counted: dict[TaskState, float] = {}  # the seconds of running tasks that earlier intervals have
        self._means: dict[str, TaskTotals] = {}  # of the tasks that have finished since the scheduler last had none
        self._cpu_use: dict[str, CpuUse] = {}  # by node
        self._busy_nodes: set[str] = set()
        self._backlog: dict[str, int] = {}  # by task name
        self._absent: dict[object, float] = {}  # when each worker died, by its name

    # The scheduler calls these as things happen.

    def cluster_ready(self) -> None:
        """Start the clock, since the time of the start is no waste that the user could avoid."""
        self._sampled_at, self._cpu_time = uptime.now(), time.process_time()

    def client_connected(self) -> None:
        self._interval.clients += 1

    def program_ended(self, memory: int, worker: str) -> None:
        self._interval.program_memory = max(self._interval.program_memory, memory)

    def task_ran(self, task: TaskState, worker: WorkerState, startstops: Iterable[Mapping[str, Any]]) -> None:
        """Note a task's time. This runs for every task, so the rest is left to `sample`."""
        seconds = 0.0
        for part in startstops:
            if part["action"] == "compute":
                seconds = part["stop"] - part["start"]
        self._finished[task.prefix.name, worker].append(seconds)
        if task in self._counted:
            self._add_seconds(task.prefix.name, worker, -self._counted.pop(task))

    def task_raised(self, task: TaskState, worker: WorkerState) -> None:
        """Count an attempt that `task_ran` has noted as not done, and as a failure unless Dask tries it again."""
        self._task(task.prefix.name).done -= 1
        if task.state == "erred":
            self.task_failed(task, worker, _as_in_traceback(str(task.exception_text)))

    def task_failed(self, task: TaskState, worker: WorkerState, exception: str) -> None:
        name, exception = _name(task.prefix.name), text.one_line(exception)
        self._task(name).failed += 1
        # Exceptions count as the same if their messages differ only in numbers and in what they quote.
        head, message = re.findall(r"(\w*(?:\(\d+,)?)(.*)", exception)[0]  # The head of an OSError has its errno.
        kind = f"{name} {head}" + re.sub(r"\S*\d\S*|'[^']*'|\"[^\"]*\"", "", message)[:_LONGEST_NAME]
        count = self._interval.errors.pop(kind, Error()).count + 1
        self._interval.errors[kind] = Error(name, text.one_line(str(task.key)), exception, _host(worker), count)

    def worker_reported(self, worker: WorkerState, digests: Mapping[Any, float]) -> None:
        for key, amount in digests.items():
            if isinstance(key, tuple) and key[-2:] == ("disk-write", "bytes") and key[0] != "p2p":
                self._node(worker).spilled += int(amount)
        idleness.add_reported(self._interval.lost, worker, digests)

    def worker_died(self, worker: WorkerState) -> None:
        """Count the work that has to be done again."""
        only_there = (task for task in worker.has_what if len(task.who_has or ()) == 1)
        lost = sum(max(0, task.prefix.duration_average) for task in only_there)
        self._interval.lost.restarts += lost + sum(self._counted.get(task, 0) for task in worker.processing)
        if len(self._absent) < _MOST_ABSENT:
            self._absent[worker.name] = uptime.now()

    def add_worker(self, scheduler: distributed.Scheduler, worker: str) -> None:
        state = scheduler.workers[worker]
        if died_at := self._absent.pop(state.name, None):
            absent = state.nthreads * (uptime.now() - died_at)
            self._interval.lost.restarts += absent
            self._node(state).threads += absent

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == journal.BACKLOG_TOPIC:
            self._backlog |= {key_split(name): int(count) for name, count in msg.items()}

    def cpu_reported(self, name: str, used: float, queued: float, seconds: float) -> tuple[float, bool]:
        """Take a node's figures. Return the seconds until its next ones are due, and whether it has tasks."""
        worker = self._scheduler.workers.get(self._scheduler.aliases.get(name, ""))
        if worker:
            # The samples since the last report have assumed its rates, and are now corrected.
            if assumed := self._cpu_use.get(node_of(worker)):
                node = self._node(worker)
                node.cpu += (used - assumed.used) * seconds
                node.working += (used + queued - assumed.used - assumed.queued) * seconds
            self._cpu_use[node_of(worker)] = CpuUse(used, queued)
        return max(2, len(self._cpu_use) / _CPU_REPORTS_A_SECOND), not worker or node_of(worker) in self._busy_nodes

    # Closing an interval

    def sample(self) -> Interval:
        """Return the totals since the last call. The head fills in the times and what the jobs hold."""
        scheduler, interval = self._scheduler, self._interval
        elapsed, cpu_time = uptime.now() - self._sampled_at, time.process_time() - self._cpu_time
        self._sampled_at, self._cpu_time = self._sampled_at + elapsed, self._cpu_time + cpu_time
        nodes: dict[str, list[WorkerState]] = defaultdict(list)
        for worker in scheduler.workers.values():
            nodes[node_of(worker)].append(worker)
        self._cpu_use = {node: use for node, use in self._cpu_use.items() if node in nodes}
        self._busy_nodes = {node for node, workers in nodes.items() if any(one.processing for one in workers)}
        self._count_finished()
        running = self._count_running()
        for node, workers in nodes.items():
            self._count_node(workers, self._cpu_use.get(node), elapsed)
        left: Counter[str] = Counter()
        for group in scheduler.task_groups.values():
            if count := sum(group.states[state] for state in _UNFINISHED):
                left[group.prefix.name] += count
        interval.left = {_name(name): count + self._backlog.get(name, 0) for name, count in left.items()}
        interval.served = elapsed if nodes else 0
        interval.scheduler_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        moment = idleness.Moment(scheduler, nodes, self._cpu_use, running, self._means)
        idleness.add_sampled(interval, moment, elapsed, cpu_time)
        interval.straggler = _name(interval.straggler)
        if not left or len(self._means) > _MOST_MEANS:
            self._means = {}
        if interval.tasks and not left:
            self._backlog = {}
        self._interval = Interval()
        return journal.bounded(interval)

    def _task(self, name: str) -> TaskTotals:
        return self._interval.tasks.setdefault(_name(name), TaskTotals())

    def _node(self, worker: WorkerState) -> NodeTotals:
        return self._interval.nodes.setdefault(_host(worker), NodeTotals())

    def _add_seconds(self, name: str, worker: WorkerState, seconds: float, longest: float = 0) -> None:
        totals = self._task(name)
        totals.seconds += seconds
        totals.longest = max(totals.longest, longest)
        self._node(worker).busy += seconds

    def _count_finished(self) -> None:
        finished, self._finished = self._finished, defaultdict(list)
        for (name, worker), times in finished.items():
            self._add_seconds(name, worker, sum(times), max(times))
            self._task(name).done += len(times)
            self._task(name).finished += sum(times)
            mean = self._means.setdefault(name, TaskTotals())
            mean.done += len(times)
            mean.seconds += sum(times)
        for (name, worker), times in finished.items():
            if (mean := self._means[name]).done > len(times) and sum(times) > 0 and mean.seconds > 0:
                node = self._node(worker)
                node.compared += len(times)
                node.slowness += len(times) * math.log(sum(times) / len(times) * mean.done / mean.seconds)

    def _count_running(self) -> list[tuple[float, TaskState]]:
        """Add the time that unfinished tasks have taken. Return them with their seconds so far, the longest first."""
        now, earlier, self._counted = time.time(), self._counted, {}
        for worker in self._scheduler.workers.values():
            for task, seconds in worker.executing.items():
                if task.processing_on is worker:
                    self._counted[task] = seconds = seconds + max(0, now - worker.last_seen)
                    self._add_seconds(task.prefix.name, worker, seconds - earlier.get(task, 0), seconds)
        running = sorted(((seconds, task) for task, seconds in self._counted.items()), key=lambda pair: -pair[0])
        self._interval.running = tuple(
            Running(_name(str(task.key)), _host(task.processing_on), round(seconds, 1))
            for seconds, task in running[:_MOST_RUNNING]
            if task.processing_on
        )
        return running

    def _count_node(self, workers: list[WorkerState], use: CpuUse | None, elapsed: float) -> None:
        node, threads = self._node(workers[0]), sum(one.nthreads for one in workers)
        node.threads += threads * elapsed
        node.actors += sum(min(len(one.actors), one.nthreads) for one in workers) * elapsed
        node.cpu += (use.used if use else 0) * elapsed
        # With no figures from the node, its tasks are not taken to wait.
        node.working += (use.used + use.queued if use else threads) * elapsed
        node.memory += sum(one.metrics.get("memory", 0) for one in workers)
        node.limit += sum(one.memory_limit or 0 for one in workers)
        node.on_disk += sum(one.metrics.get("spilled_bytes", {}).get("disk", 0) for one in workers)
        percents = [percent for one in workers if (percent := one.metrics.get("gpu_utilization")) is not None]
        if gpus := workers[0].extra.get("node_gpus", 0):
            share = sum(percents) / len(percents) / 100 if percents else 1
            node.working += share * threads * elapsed
            node.gpus += gpus * elapsed * bool(percents)
            node.gpu_busy += share * gpus * elapsed * bool(percents)


def _host(worker: WorkerState) -> str:
    return node_of(worker).partition("@")[0]


def _name(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME and name.isprintable() else text.one_line(name, _LONGEST_NAME - 3)


def _as_in_traceback(representation: str) -> str:
    """Turn ValueError('singular matrix') into ValueError: singular matrix, where that is possible."""
    if match := re.fullmatch(r"""(\w+)\(('[^']{0,1000}'|"[^"]{0,1000}")\)""", representation):
        with suppress(ValueError, SyntaxError):
            return f"{match[1]}: {ast.literal_eval(match[2])}"
    return representation
