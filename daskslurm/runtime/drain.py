"""Draining a job: its running tasks finish, and its results go to the workers that stay.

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
from daskslurm.plan import scaling
from daskslurm.process import uptime
from daskslurm.protocol.roles import Drain, Drained
from daskslurm.runtime import shuffles
from daskslurm.runtime.failing import fail_task
from daskslurm.runtime.members import Members, is_pinned

_EVERY = 0.1
_ASK_AGAIN = 10.0
_SLOWEST = 10 * 2**20  # bytes a second; a slower hand-over has stalled
MOST_CUTS = 3


@dataclass
class _Move:
    to: WorkerState
    asked_at: float


class Drains:
    def __init__(self, scheduler: distributed.Scheduler, members: Members, patience: float) -> None:
        self.scatters = 0  # under way; each has already chosen its workers
        self._scheduler = scheduler
        self._members = members
        self._patience = patience
        self._moves: dict[str, dict[TaskState, _Move]] = {}  # by job
        self._cuts: Counter[Key] = Counter()

    async def drain(self, order: Drain) -> Drained:
        moves = self._moves[order.job] = {}
        try:
            return await self._drain(order, moves)
        finally:
            if self._moves.get(order.job) is moves:
                del self._moves[order.job]

    async def _drain(self, order: Drain, moves: dict[TaskState, _Move]) -> Drained:
        members, job = self._members, order.job
        deadline = uptime.now() + (math.inf if order.seconds is None else order.seconds)
        members.hold(job)
        for worker in members.of(job):
            keys = [task.key for task in worker.processing if not (is_pinned(task) or task.actor)]
            self._scheduler.worker_send(worker.address, {"op": "daskslurm-give-back", "keys": keys})
        moved_at, crowded = uptime.now(), ""
        while True:
            began, workers = uptime.now(), members.of(job)
            left = self._only_here(workers)
            arrived = moves.keys() - left
            for task in arrived:
                del moves[task]
            moved_at = began if arrived or not left else moved_at
            if not order.forced and (obstacle := self._obstacle(workers, left, moves, began - moved_at)):
                members.admit(job)
                return Drained(job, order.number, obstacle)
            crowded = crowded or (self._lack_of_room(left, moves) if self._scheduler.running else "")
            busy = any(worker.processing for worker in workers) or shuffles.involving(self._scheduler, workers)
            if not (left or busy or self.scatters) or began >= deadline:
                break
            self._hand_over(left, moves)
            await asyncio.sleep(min(max(_EVERY, 5 * (uptime.now() - began)), max(0, deadline - began)))
        loss = self._loss(workers, left) or (crowded and f"{crowded}, so they spill to disk")
        if order.at_time_limit:
            self._count_cuts(job, workers)
        await members.drop(job)
        return Drained(job, order.number, loss=loss)

    def _only_here(self, workers: list[WorkerState]) -> set[TaskState]:
        is_held = self._members.is_held
        return {task for one in workers for task in one.has_what if all(map(is_held, task.who_has or ()))}

    def _rooms(self) -> dict[WorkerState, float]:
        """Of the workers that stay, less what is on its way to them."""
        rooms = {one: scaling.room(one.memory_limit) - one.nbytes for one in self._scheduler.running}
        for moves in self._moves.values():
            for task, move in moves.items():
                if move.to in rooms and task not in move.to.has_what:
                    rooms[move.to] -= task.get_nbytes()
        return rooms

    def _lack_of_room(self, left: set[TaskState], moves: dict[TaskState, _Move]) -> str:
        unplaced = [task for task in left if task not in moves or moves[task].to not in self._scheduler.running]
        rooms = self._rooms() if unplaced else {}
        on_gpus = list(filter(self._members.is_on_gpu, unplaced))
        cuda_rooms = {one: room for one, room in rooms.items() if self._members.is_cuda(one)}
        for tasks, among, kind in ((unplaced, rooms, "worker"), (on_gpus, cuda_rooms, "GPU worker")):
            size, room = sum(task.get_nbytes() for task in tasks), sum(max(0, one) for one in among.values())
            if tasks and not among:
                return f"no other {kind} is there to take its {text.size(size)} of results"
            if size > room:
                return f"the other {kind}s have room for {text.size(room)} of its {text.size(size)} of results"
        return ""

    def _obstacle(
        self, workers: list[WorkerState], left: set[TaskState], moves: dict[TaskState, _Move], stalled: float
    ) -> str:
        if any(worker.actors for worker in workers):
            return "it holds an actor, which cannot be moved"
        if not self._scheduler.running and shuffles.involving(self._scheduler, workers):
            return "no other worker is there to finish its shuffle"
        largest = max((task.get_nbytes() for task in left), default=0)
        if stalled > 2 * self._patience + largest / _SLOWEST:
            return f"{text.count(len(left), 'result')} could not be moved, such as {next(iter(left)).key}"
        return self._lack_of_room(left, moves)

    def _hand_over(self, left: set[TaskState], moves: dict[TaskState, _Move]) -> None:
        now, running = uptime.now(), self._scheduler.running
        asks: dict[WorkerState, list[Key]] = defaultdict(list)
        for task, move in list(moves.items()):
            if move.to not in running:
                del moves[task]
            elif now > move.asked_at + _ASK_AGAIN:  # a worker forgets a transfer that has failed
                move.asked_at = now
                asks[move.to].append(task.key)
        # First what cannot be computed again, in case time runs out.
        unplaced = [task for task in left - moves.keys() if not task.actor]
        unplaced.sort(key=lambda task: (bool(task.run_spec), -task.get_nbytes()))
        for on_gpu in (True, False) if unplaced else ():
            rooms = [(one, room) for one, room in self._rooms().items() if not on_gpu or self._members.is_cuda(one)]
            roomiest = [(one.nbytes if room == math.inf else -room, one.address, one) for one, room in rooms]
            heapq.heapify(roomiest)
            for task in (task for task in unplaced if roomiest and self._members.is_on_gpu(task) == on_gpu):
                fullness, address, worker = roomiest[0]
                heapq.heapreplace(roomiest, (fullness + task.get_nbytes(), address, worker))
                moves[task] = _Move(worker, now)
                asks[worker].append(task.key)
        for worker, keys in asks.items():
            with suppress(CommClosedError):  # it is about to be removed
                self._scheduler.request_acquire_replicas(worker.address, keys, stimulus_id=f"drain-{time.time()}")

    def _loss(self, workers: list[WorkerState], left: set[TaskState]) -> str:
        gone = sum(not task.run_spec or task.actor for task in left)
        running = sum(len(worker.processing) for worker in workers)
        parts = [
            gone and f"lost: {text.count(gone, 'scattered value')}",
            len(left) - gone and f"to be computed again: {text.count(len(left) - gone, 'result')}",
            running and f"to start again: {text.count(running, 'task')}",
            shuffles.involving(self._scheduler, workers) and "to start again: a shuffle",
        ]
        why = "time ran out" if self._scheduler.running else "no other worker was there"
        return "; ".join([why, *(part for part in parts if part)]) if any(parts) else ""

    def _count_cuts(self, job: str, workers: list[WorkerState]) -> None:
        """What is longer than a job would start again for ever. A task that began late was only unlucky."""
        served = time.time() - self._members.admitted_at.get(job, 0)
        for task, seconds in [pair for worker in workers for pair in worker.executing.items()]:
            if seconds > served / 2:
                self._cuts[task.key] += 1
            if self._cuts[task.key] >= MOST_CUTS:
                cause = f"task {task.key} has run into the time limit of {self._cuts.pop(task.key)} jobs"
                fail_task(self._scheduler, task, RuntimeError(f"{cause}; give the jobs more time, or split the task"))
        for shuffle in shuffles.involving(self._scheduler, workers):
            self._cuts[shuffle] += 1
            if self._cuts[shuffle] >= MOST_CUTS:
                cause = f"a shuffle has had to start again at the time limit of {self._cuts[shuffle]} jobs"
                for task in shuffles.tasks_of(self._scheduler, shuffle):
                    fail_task(
                        self._scheduler, task, RuntimeError(f"{cause}; give the jobs more time, or raise --grace")
                    )
