"""Which workers can load a result that only GPU workers hold.

No type tells that, since a tuple or a model may hold GPU memory. So a worker of each other kind tries to load the
result, before any is asked to keep it. Dask would fail the task if that went wrong.
"""

import asyncio
import random
import weakref
from collections.abc import Collection

import distributed
from distributed.scheduler import TaskState

from daskslurm.scheduler.jobs import JobWorkers, WorkerKind, has_gpu

GPU_LIBRARIES = ("cupy", "cudf", "cuml", "cugraph", "rmm", "pylibcudf", "numba.cuda", "dask_cuda", "dask_cudf")
_MOST_KEYS, _MOST_BYTES = 100, 2**28  # in one try


class Loadable:
    def __init__(self, scheduler: distributed.Scheduler, jobs: JobWorkers) -> None:
        self._scheduler = scheduler
        self._jobs = jobs
        self._tried: weakref.WeakKeyDictionary[TaskState, dict[WorkerKind, bool]] = weakref.WeakKeyDictionary()

    def on(self, task: TaskState, kind: WorkerKind) -> bool | None:
        """Return whether that kind of worker can load the result, or None if none has tried."""
        holders = task.who_has or ()
        if task.actor or not all(map(has_gpu, holders)) or kind in map(self._jobs.kind_of, holders):
            return True
        if not kind.has_gpu and (task.type or "").startswith(GPU_LIBRARIES):
            return False
        return self._tried.get(task, {}).get(kind)

    def needs_gpu(self, task: TaskState) -> bool:
        """Return whether the result is known to hold GPU memory."""
        failed = [kind for kind, loaded in self._tried.get(task, {}).items() if not loaded]
        return (task.type or "").startswith(GPU_LIBRARIES) or any(not kind.has_gpu for kind in failed)

    def _kinds(self) -> set[WorkerKind]:
        return {self._jobs.kind_of(one) for one in self._scheduler.running}

    def has_untried(self, tasks: Collection[TaskState]) -> bool:
        kinds = self._kinds()
        return any(self.on(task, kind) is None for task in tasks for kind in kinds)

    async def try_some(self, tasks: Collection[TaskState], timeout: float) -> bool:
        """Have a worker try some results that its kind has not tried, and return whether it has told of any."""
        # The choice is random, so that one worker that is stuck is not asked every time.
        untried = {kind for kind in self._kinds() if any(self.on(task, kind) is None for task in tasks)}
        worker = random.choice([one for one in self._scheduler.running if self._jobs.kind_of(one) in untried])
        kind = self._jobs.kind_of(worker)
        batch, size = [], 0
        for task in (task for task in tasks if self.on(task, kind) is None):
            batch.append(task)
            size += task.get_nbytes()
            if len(batch) >= _MOST_KEYS or size >= _MOST_BYTES:
                break
        holders = [(task.key, next(iter(task.who_has or ())).address) for task in batch]
        try:
            answers = await asyncio.wait_for(
                self._scheduler.rpc(worker.address).daskslurm_can_load(holders=holders), timeout
            )
        except OSError:
            return False
        for task, loaded in zip(batch, answers, strict=False):
            if loaded is not None:
                self._tried.setdefault(task, {})[kind] = loaded
        return any(loaded is not None for loaded in answers)
