"""When a worker keeps the memory that it frees. Fresh pages cost array work about as much as its arithmetic."""

import asyncio
import logging
import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

import distributed

from daskslurm.runtime import heap

logger = logging.getLogger("distributed.worker")

_LOOK_EVERY, _IDLE_AFTER = 0.05, 1.0
_SHORTEST_STALL, _LONGEST_STALL = 0.1, 0.5
_STALLED_TRIM_EVERY = 5.0  # a task cannot allocate during a trim, and nothing can call one off during a stall
_DASKS_TARGET = 0.6
_BELOW_DASK = 0.9
_MOST_RESERVE = 0.25  # of the limit: an array of zeros takes memory there even where it is never written
_FILLED_BETWEEN_LOOKS = 2**28  # by one thread
_IDLE_GROWTH = 2**24  # the kernel fills holes in the heap again, to make huge pages
_MOST_TIME_TRIMMING = 0.1
_SPARE_ARENAS = 8
_PAGE = os.sysconf("SC_PAGE_SIZE")


@dataclass(frozen=True)
class Keeping:
    """What a nanny tells its worker."""

    share: int  # of the node's memory, in place of a limit where it has none
    arenas: int  # 0 if the user has chosen
    node_is_short: Connection  # readable while it is


class Keeper:
    def __init__(self, worker: distributed.Worker, keeping: Keeping) -> None:
        self._worker, self._node_is_short = worker, keeping.node_is_short
        manager = worker.memory_manager
        limit = self._limit = manager.memory_limit or keeping.share
        fractions = (manager.memory_target_fraction, manager.memory_spill_fraction, manager.memory_pause_fraction)
        self._dask_acts_at = limit * min([_DASKS_TARGET, *filter(None, fractions)])
        self._dask_pauses_at = limit * (manager.memory_pause_fraction or 1)
        self._ceiling = min(self._dask_acts_at * _BELOW_DASK, limit - _FILLED_BETWEEN_LOOKS * worker.state.nthreads)
        self._statm = os.open("/proc/self/statm", os.O_RDONLY)
        reserve = int(max(min(self._ceiling - self._resident(), limit * _MOST_RESERVE), 0))
        self._heap = heap.Heap(reserve, keeping.arenas or worker.state.nthreads + _SPARE_ARENAS)
        self._working = asyncio.Event()
        self._trim_costs = deque([0.0], maxlen=2)
        self._trimmed_at = 0.0
        self._measure = worker.monitor.get_process_memory
        worker.monitor.get_process_memory = self._memory_for_dask  # type: ignore[method-assign]
        self._watching = asyncio.create_task(self._watch())

    @classmethod
    def start(cls, worker: distributed.Worker, keeping: Keeping) -> "Keeper | None":
        try:
            if not heap.is_glibcs():
                logger.info("Freed memory is left to the allocator, which is not glibc's")
            elif keeping.arenas != 1 and not heap.addresses_are_free():
                logger.info("Freed memory is not kept, as the address space is limited")
            else:
                return cls(worker, keeping)
        except (OSError, RuntimeError) as error:  # no timer, or no thread
            logger.warning("Freed memory is not kept: %s", error)
        return None

    def task_starts(self) -> None:
        if not self._working.is_set():
            self._working.set()
            self._look()

    def _resident(self) -> int:
        return int(os.pread(self._statm, 128, 0).split()[1]) * _PAGE

    def _memory_for_dask(self) -> int:
        """Dask spills and pauses by this figure, which must not count what is only kept."""
        if (memory := self._measure()) <= self._dask_acts_at:
            return memory
        self._give_back(at_any_cost=memory > self._dask_pauses_at)
        return self._measure()

    @property
    def _rest(self) -> float:
        """A trim visits every free block, which is slow in a heap of millions. One slow trim has only freed much."""
        return min(self._trim_costs) / _MOST_TIME_TRIMMING

    def _give_back(self, at_any_cost: bool = False) -> None:
        self._heap.stop_keeping()
        began = time.monotonic()
        if at_any_cost or began - self._trimmed_at > self._rest:
            self._heap.give_back()
            self._trimmed_at = time.monotonic()
            self._trim_costs.append(self._trimmed_at - began)

    def _look(self) -> None:
        resident = self._resident()
        if resident > self._ceiling or self._node_is_short.poll():
            self._give_back()
        else:
            self._heap.keep()
        # A task that holds the GIL keeps us from looking, and may fill memory meanwhile.
        to_fill = (self._limit * _BELOW_DASK - resident) / _FILLED_BETWEEN_LOOKS * _LOOK_EVERY
        patience = max(min(to_fill, _LONGEST_STALL), _SHORTEST_STALL, self._rest)
        self._heap.give_back_in(patience, then_every=max(patience, _STALLED_TRIM_EVERY))

    async def _watch(self) -> None:
        while True:
            await self._while_idle()
            for _ in self._until_idle():
                self._look()
                await asyncio.sleep(_LOOK_EVERY)
            self._working.clear()
            self._heap.give_back_in(0)
            self._give_back(at_any_cost=True)

    def _until_idle(self) -> Iterator[None]:
        state, seen, busy_at = self._worker.state, -1, 0.0
        while True:
            if state.executing or state.long_running or state.transition_counter != seen:
                seen, busy_at = state.transition_counter, time.monotonic()
            if time.monotonic() > busy_at + _IDLE_AFTER:
                return
            yield

    async def _while_idle(self) -> None:
        """Results are dropped while no task runs, too."""
        state = self._worker.state
        seen, resident = state.transition_counter, self._resident()
        while not self._working.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._working.wait(), _IDLE_AFTER)
                return
            if state.transition_counter != seen or self._resident() > resident + _IDLE_GROWTH:
                self._give_back(at_any_cost=True)
                seen, resident = state.transition_counter, self._resident()
