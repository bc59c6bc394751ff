"""When a job is drained, its running tasks finish and its results go to the workers that stay.

Dask's `retire_workers` gives up running tasks and shuffles, and takes no notice of room or of a deadline.
"""

import asyncio
import heapq
import math
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass

import distributed
from dask.typing import Key
from distributed.comm.core import CommClosedError
from distributed.scheduler import TaskState, WorkerState

from daskslurm import text
from daskslurm.plan.sizing import room_for_results
from daskslurm.process import uptime
from daskslurm.protocol.roles import Drain, Drained
from daskslurm.scheduler import shuffles
from daskslurm.scheduler.failing import fail_task
from daskslurm.scheduler.jobs import JobWorkers, WorkerKind, is_pinned
from daskslurm.scheduler.loadable import Loadable

_CHECK_EVERY = 0.1
_RETRY_AFTER = 10.0
_SLOWEST = 10 * 2**20  # A transfer below this many bytes a second has stalled.
_MAX_INTERRUPTIONS = 3


@dataclass
class _Move:
    to: WorkerState
    asked_at: float


class Drains:
    def __init__(self, scheduler: distributed.Scheduler, jobs: JobWorkers, node_timeout: float) -> None:
        self.scatters = 0  # Each scatter that is under way has already chosen its workers.
        self._scheduler = scheduler
        self._jobs = jobs
        self.loadable = Loadable(scheduler, jobs)
        self._node_timeout = node_timeout
        self._moves: dict[str, dict[TaskState, _Move]] = {}  # by job
        self._interruptions: Counter[Key] = Counter()

    async def drain(self, request: Drain) -> Drained:
        moves = self._moves[request.job] = {}
        try:
            return await self._drain(request, moves)
        finally:
            if self._moves.get(request.job) is moves:
                del self._moves[request.job]

    async def _drain(self, request: Drain, moves: dict[TaskState, _Move]) -> Drained:
        jobs = self._jobs
        job = request.job
        deadline = uptime.now() + (math.inf if request.seconds is None else request.seconds)
        jobs.start_draining(job)
        for worker in jobs.of(job):
            keys = [task.key for task in worker.processing if not (is_pinned(task) or task.actor)]
            self._scheduler.worker_send(worker.address, {"op": "daskslurm-reschedule", "keys": keys})
        moved_at = uptime.now()
        crowded = ""
        while True:
            began = uptime.now()
            workers = jobs.of(job)
            left = self._unreplicated(workers)
            arrived = moves.keys() - left
            for task in arrived:
                del moves[task]
            moved_at = began if arrived or not left else moved_at
            # Where the workers that are known to load the results have no room, other kinds try to load them.
            timeout = min(deadline, moved_at + self._stall_timeout(left)) - began
            if timeout > 0 and self._lack_of_room(left, moves) and self.loadable.has_untried(left):
                if request.forced:  # What can be moved already must not wait, since time may run out.
                    self._move_results(left, moves)
                if await self.loadable.try_some(left, timeout):
                    moved_at = uptime.now()
                else:
                    await asyncio.sleep(_CHECK_EVERY)
                continue
            if not request.forced and (obstacle := self._obstacle(workers, left, moves, began - moved_at)):
                jobs.admit(job)
                return Drained(job, request.number, obstacle)
            crowded = crowded or (self._lack_of_room(left, moves) if self._scheduler.running else "")
            busy = any(worker.processing for worker in workers) or shuffles.involving(self._scheduler, workers)
            if not (left or busy or self.scatters) or began >= deadline:
                break
            self._move_results(left, moves)
            await asyncio.sleep(min(max(_CHECK_EVERY, 5 * (uptime.now() - began)), max(0, deadline - began)))
        loss = self._loss(workers, left) or (crowded and f"{crowded}, so they spill to disk")
        if request.at_time_limit:
            self._count_interruptions(job, workers)
        await jobs.drop(job)
        return Drained(job, request.number, loss=loss)

    def _unreplicated(self, workers: list[WorkerState]) -> set[TaskState]:
        is_held = self._jobs.is_held
        results = {task for one in workers for task in one.has_what if all(map(is_held, task.who_has or ()))}
        # A worker that has called an actor counts as holding it, but has only a proxy.
        return results | {task for one in workers for task in one.actors if task.state == "memory"}

    def _stall_timeout(self, left: set[TaskState]) -> float:
        return 2 * self._node_timeout + max((task.get_nbytes() for task in left), default=0) / _SLOWEST

    def _by_destinations(self, tasks: list[TaskState]) -> list[tuple[frozenset[WorkerKind], list[TaskState]]]:
        """Group results by the kinds of staying worker that can load them. Those with the fewest come first."""
        kinds = {self._jobs.kind_of(one) for one in self._scheduler.running}
        found: dict[frozenset[WorkerKind], list[TaskState]] = defaultdict(list)
        for task in tasks:
            found[frozenset(kind for kind in kinds if self.loadable.on(task, kind))].append(task)
        return sorted(found.items(), key=lambda pair: len(pair[0]))

    def _free_memory(self) -> dict[WorkerState, float]:
        """Return the free memory of each worker that stays, less what is on its way there."""
        rooms = {one: room_for_results(one.memory_limit) - one.nbytes for one in self._scheduler.running}
        for moves in self._moves.values():
            for task, move in moves.items():
                if move.to in rooms and task not in move.to.has_what:
                    rooms[move.to] -= task.get_nbytes()
        return rooms

    def _lack_of_room(self, left: set[TaskState], moves: dict[TaskState, _Move]) -> str:
        unplaced = [task for task in left if task not in moves or moves[task].to not in self._scheduler.running]
        rooms = self._free_memory() if unplaced else {}
        if unplaced and not rooms:
            size = sum(task.get_nbytes() for task in unplaced)
            return f"no other worker is there to take its {text.size(size)} of results"
        for kinds, tasks in [(None, unplaced), *self._by_destinations(unplaced)]:
            size = sum(task.get_nbytes() for task in tasks)
            among = [room for one, room in rooms.items() if kinds is None or self._jobs.kind_of(one) in kinds]
            which = "worker" if len(among) == len(rooms) else "GPU worker"
            if tasks and not among:
                return f"no other GPU worker is there to take its {text.size(size)} of results"
            if size > (room := sum(max(0, one) for one in among)):
                return f"the other {which}s have room for {text.size(room)} of its {text.size(size)} of results"
        return ""

    def _obstacle(
        self, workers: list[WorkerState], left: set[TaskState], moves: dict[TaskState, _Move], stalled: float
    ) -> str:
        if any(worker.actors for worker in workers):
            return "it holds an actor, which cannot be moved"
        if not self._scheduler.running and shuffles.involving(self._scheduler, workers):
            return "no other worker is there to finish its shuffle"
        if stalled > self._stall_timeout(left):
            return f"{text.count(len(left), 'result')} could not be moved, such as {next(iter(left)).key}"
        return self._lack_of_room(left, moves)

    def _move_results(self, left: set[TaskState], moves: dict[TaskState, _Move]) -> None:
        now = uptime.now()
        running = self._scheduler.running
        asks: dict[WorkerState, list[Key]] = defaultdict(list)
        for task, move in list(moves.items()):
            if move.to not in running:
                del moves[task]
            elif now > move.asked_at + _RETRY_AFTER:  # A worker forgets a transfer that has failed.
                move.asked_at = now
                asks[move.to].append(task.key)
        # What cannot be computed again goes first, in case time runs out.
        unplaced = [task for task in left - moves.keys() if not task.actor]
        unplaced.sort(key=lambda task: (bool(task.run_spec), -task.get_nbytes()))
        for kinds, tasks in self._by_destinations(unplaced):
            rooms = [(one, room) for one, room in self._free_memory().items() if self._jobs.kind_of(one) in kinds]
            roomiest = [(one.nbytes if room == math.inf else -room, one.address, one) for one, room in rooms]
            heapq.heapify(roomiest)
            for task in tasks if roomiest else ():
                fullness, address, worker = roomiest[0]
                heapq.heapreplace(roomiest, (fullness + task.get_nbytes(), address, worker))
                moves[task] = _Move(worker, now)
                asks[worker].append(task.key)
        for worker, keys in asks.items():
            with suppress(CommClosedError):  # The worker is about to be removed.
                self._scheduler.request_acquire_replicas(worker.address, keys, stimulus_id=f"drain-{time.time()}")

    def _loss(self, workers: list[WorkerState], left: set[TaskState]) -> str:
        actors = sum(task.actor for task in left)
        scattered = sum(not task.run_spec for task in left)
        running = sum(len(worker.processing) for worker in workers)
        parts = []
        if actors:
            parts.append(f"lost: the state of {text.count(actors, 'actor')}")
        if scattered:
            parts.append(f"lost: {text.count(scattered, 'scattered value')}")
        if others := len(left) - actors - scattered:
            parts.append(f"to be computed again: {text.count(others, 'result')}")
        if running:
            parts.append(f"to start again: {text.count(running, 'task')}")
        if shuffles.involving(self._scheduler, workers):
            parts.append("to start again: a shuffle")
        why = "time ran out" if self._scheduler.running else "no other worker was there"
        return "; ".join([why, *parts]) if parts else ""

    def _count_interruptions(self, job: str, workers: list[WorkerState]) -> None:
        """Fail work that keeps hitting time limits, or it would restart for ever. A task that began late is excused."""
        served = time.time() - self._jobs.admitted_at.get(job, 0)
        for task, seconds in [pair for worker in workers for pair in worker.executing.items()]:
            if seconds > served / 2:
                self._interruptions[task.key] += 1
            if self._interruptions[task.key] >= _MAX_INTERRUPTIONS:
                cause = f"task {task.key} has run into the time limit of {self._interruptions.pop(task.key)} jobs"
                fail_task(self._scheduler, task, RuntimeError(f"{cause}; give the jobs more time, or split the task"))
        for shuffle in shuffles.involving(self._scheduler, workers):
            self._interruptions[shuffle] += 1
            if self._interruptions[shuffle] >= _MAX_INTERRUPTIONS:
                cause = f"a shuffle has had to start again at the time limit of {self._interruptions[shuffle]} jobs"
                for task in shuffles.tasks_of(self._scheduler, shuffle):
                    fail_task(
                        self._scheduler, task, RuntimeError(f"{cause}; give the jobs more time, or raise --grace")
                    )
