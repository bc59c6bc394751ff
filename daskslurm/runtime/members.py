"""Which job each worker belongs to, and which jobs' workers get tasks."""

import asyncio
import time
from collections import defaultdict
from typing import Any

import distributed
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from daskslurm.protocol.roles import Elastic

FIRST_JOB = ""
_ON_GPUS = ("cupy", "cudf", "cuml", "cugraph", "rmm", "pylibcudf", "numba.cuda", "dask_cuda")


def job_of(worker: WorkerState) -> str:
    return str(worker.extra.get("slurm_job", FIRST_JOB))


def is_pinned(task: TaskState) -> bool:
    return bool(task.worker_restrictions or task.host_restrictions) and not task.loose_restrictions


def has_resources(worker: WorkerState, task: TaskState) -> bool:
    return all(worker.resources.get(name, 0) >= amount for name, amount in (task.resource_restrictions or {}).items())


class Members(distributed.SchedulerPlugin):
    """A worker is held back by its status on the scheduler alone, so it can still run what it has."""

    name = "daskslurm-members"

    def __init__(self, scheduler: distributed.Scheduler) -> None:
        self.first: Elastic | None = None  # None until other jobs are to come
        self.workers: dict[str, dict[str, WorkerState]] = defaultdict(dict)  # by job and address
        self.admitted_at = {FIRST_JOB: 0.0}
        self.draining: set[str] = set()
        self._scheduler = scheduler
        self._jobs: dict[str, str] = {}  # by address
        self._own_status: dict[str, Status] = {}
        self._grants: set[asyncio.Task[None]] = set()

    def of(self, job: str) -> list[WorkerState]:
        return list(self.workers.get(job, {}).values())

    def is_held(self, worker: WorkerState) -> bool:
        return job_of(worker) not in self.admitted_at or job_of(worker) in self.draining

    def is_cuda(self, worker: WorkerState) -> bool:
        return bool(worker.extra.get("cuda", self.first and self.first.cuda))

    def is_on_gpu(self, task: TaskState) -> bool:
        return (task.type or "").startswith(_ON_GPUS) and any(map(self.is_cuda, task.who_has or ()))

    def shown_status(self, worker: WorkerState, own: Status) -> Status:
        """What the scheduler takes the worker to be, once that has said how it is."""
        if job_of(worker) == FIRST_JOB:
            if own is Status.running:
                self._grant_group(worker)
            return own
        self._own_status[worker.address] = own
        if own not in (Status.running, Status.paused) or not self.is_held(worker):
            return own
        return Status.closing_gracefully if job_of(worker) in self.draining else Status.init

    def admit(self, job: str) -> None:
        self.admitted_at.setdefault(job, time.time())
        self.draining.discard(job)
        # All at once, or the first would be given every task that waits.
        self._scheduler.running.update(one for one in self.of(job) if self._own_status[one.address] is Status.running)
        self._refresh(job)

    def hold(self, job: str) -> None:
        self.draining.add(job)
        self._refresh(job)

    def _refresh(self, job: str) -> None:
        for worker in self.of(job):
            own = self._own_status[worker.address]
            self._scheduler.handle_worker_status_change(own, worker, f"daskslurm-job-{job}-{time.time()}")

    async def drop(self, job: str) -> None:
        self.hold(job)
        self.admitted_at.pop(job, None)
        stimulus = f"daskslurm-job-{job}-left-{time.time()}"
        remove = self._scheduler.remove_worker
        await asyncio.gather(*(remove(one.address, stimulus_id=stimulus, expected=True) for one in self.of(job)))
        self.draining.discard(job)

    def become_elastic(self, first: Elastic) -> None:
        self.first = first
        for worker in self.of(FIRST_JOB):
            self._grant_group(worker)

    def _grant_group(self, worker: WorkerState) -> None:
        """The first job's workers have started without their group's resource."""

        async def grant(resources: dict[str, float]) -> None:
            scheduler = self._scheduler
            while scheduler.workers.get(worker.address) is worker:
                try:
                    await scheduler.rpc(worker.address).daskslurm_set_resources(resources=resources)
                except OSError:
                    await asyncio.sleep(1)
                    continue
                if worker in scheduler.running:
                    runnable = scheduler.bulk_schedule_unrunnable_after_adding_worker(worker)
                    scheduler.transitions(runnable, f"daskslurm-group-{time.time()}")
                return

        if self.first and self.first.group not in worker.resources:
            self._grants.add(task := asyncio.create_task(grant({self.first.group: worker.nthreads})))
            task.add_done_callback(self._grants.discard)

    def draining_home(self, task: TaskState) -> WorkerState | None:
        """For a task that can run only on a worker that drains, as a shuffle's outputs can."""
        if not self.draining or task.loose_restrictions:
            return None
        named = (self._scheduler.workers.get(address) for address in task.worker_restrictions or ())
        return next((one for one in named if one and job_of(one) in self.draining and has_resources(one, task)), None)

    def add_worker(self, scheduler: distributed.Scheduler, worker: str) -> None:
        state = scheduler.workers[worker]
        self._jobs[worker], self._own_status[worker] = job_of(state), state.status
        self.workers[job_of(state)][worker] = state

    def remove_worker(self, scheduler: distributed.Scheduler, worker: str, **kwargs: Any) -> None:
        job = self._jobs.pop(worker)
        del self._own_status[worker], self.workers[job][worker]
        if not self.workers[job]:
            del self.workers[job]
