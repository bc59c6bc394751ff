"""The scheduler tracks which job each worker belongs to, and which jobs' workers get tasks."""

import asyncio
import time
from collections import defaultdict
from typing import Any, NamedTuple

import distributed
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from daskslurm.protocol.roles import EnableScaling

FIRST_JOB = ""


class WorkerKind(NamedTuple):
    group: str
    has_gpu: bool


def job_of(worker: WorkerState) -> str:
    return str(worker.extra.get("slurm_job", FIRST_JOB))


def has_gpu(worker: WorkerState) -> bool:
    return bool(worker.extra.get("has_gpu"))


def is_cuda(worker: WorkerState) -> bool:
    return bool(worker.extra.get("cuda"))


def is_pinned(task: TaskState) -> bool:
    return bool(task.worker_restrictions or task.host_restrictions) and not task.loose_restrictions


def has_resources(worker: WorkerState, task: TaskState) -> bool:
    return all(worker.resources.get(name, 0) >= amount for name, amount in (task.resource_restrictions or {}).items())


class JobWorkers(distributed.SchedulerPlugin):
    """Withholds new tasks from a job's workers by their status on the scheduler, so they still run what they have."""

    name = "daskslurm-jobs"

    def __init__(self, scheduler: distributed.Scheduler) -> None:
        self.first: EnableScaling | None = None  # It is None until other jobs may join.
        self.workers: dict[str, dict[str, WorkerState]] = defaultdict(dict)  # by job and address
        self.admitted_at = {FIRST_JOB: 0.0}
        self.draining: set[str] = set()
        self.suspended: set[str] = set()
        self._scheduler = scheduler
        self._job_by_address: dict[str, str] = {}
        self._own_status: dict[str, Status] = {}
        self._grants: set[asyncio.Task[None]] = set()

    def of(self, job: str) -> list[WorkerState]:
        return list(self.workers.get(job, {}).values())

    def is_held(self, worker: WorkerState) -> bool:
        return job_of(worker) not in self.admitted_at or job_of(worker) in self.draining

    def kind_of(self, worker: WorkerState) -> WorkerKind:
        return WorkerKind(str(worker.extra.get("group", self.first and self.first.group)), has_gpu(worker))

    def effective_status(self, worker: WorkerState, own: Status) -> Status:
        """Return the status that the scheduler records for a worker that has reported `own`."""
        if job_of(worker) == FIRST_JOB:
            if own is Status.running:
                self._grant_group(worker)
            return own
        self._own_status[worker.address] = own
        if own is Status.running and job_of(worker) in self.suspended and not self.is_held(worker):
            return Status.paused
        if own not in (Status.running, Status.paused) or not self.is_held(worker):
            return own
        return Status.closing_gracefully if job_of(worker) in self.draining else Status.init

    def admit(self, job: str) -> None:
        self.admitted_at.setdefault(job, time.time())
        self.draining.discard(job)
        # All are added at once, or the first would be given every task that waits.
        own = self._own_status
        running = [one for one in self.of(job) if self.effective_status(one, own[one.address]) is Status.running]
        self._scheduler.running.update(running)
        self._refresh(job)

    def start_draining(self, job: str) -> None:
        self.draining.add(job)
        self._refresh(job)
        # A task for a paused worker waits for it to be running again, which a draining one never is.
        pinned = {task.key: "processing" for task in self._scheduler.unrunnable if self.draining_worker_for(task)}
        self._scheduler.transitions(pinned, f"daskslurm-job-{job}-{time.time()}")  # type: ignore[arg-type]

    def set_suspended(self, job: str, value: bool) -> None:
        self.keep_suspended_alive()
        if value:
            self.suspended.add(job)
        else:
            self.suspended.discard(job)
        self._refresh(job)

    def keep_suspended_alive(self) -> None:
        for worker in (worker for job in self.suspended for worker in self.of(job)):
            worker.last_seen = time.time()

    def _refresh(self, job: str) -> None:
        for worker in self.of(job):
            own = self._own_status[worker.address]
            self._scheduler.handle_worker_status_change(own, worker, f"daskslurm-job-{job}-{time.time()}")

    async def drop(self, job: str) -> None:
        self.start_draining(job)
        self.admitted_at.pop(job, None)
        stimulus = f"daskslurm-job-{job}-left-{time.time()}"
        remove = self._scheduler.remove_worker
        await asyncio.gather(*(remove(one.address, stimulus_id=stimulus, expected=True) for one in self.of(job)))
        self.draining.discard(job)
        self.suspended.discard(job)

    def enable_scaling(self, first: EnableScaling) -> None:
        self.first = first
        for worker in self.of(FIRST_JOB):
            self._grant_group(worker)

    def _grant_group(self, worker: WorkerState) -> None:
        """Give a worker of the first job its group's resource, which it started without."""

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
            task = asyncio.create_task(grant({self.first.group: worker.nthreads}))
            self._grants.add(task)
            task.add_done_callback(self._grants.discard)

    def draining_worker_for(self, task: TaskState) -> WorkerState | None:
        """Return the draining worker that the task is restricted to, as a shuffle's outputs can be."""
        if not self.draining or task.loose_restrictions:
            return None
        named = (self._scheduler.workers.get(address) for address in task.worker_restrictions or ())
        return next((one for one in named if one and job_of(one) in self.draining and has_resources(one, task)), None)

    def add_worker(self, scheduler: distributed.Scheduler, worker: str) -> None:
        state = scheduler.workers[worker]
        self._job_by_address[worker] = job_of(state)
        self._own_status[worker] = state.status
        self.workers[job_of(state)][worker] = state

    def remove_worker(self, scheduler: distributed.Scheduler, worker: str, **kwargs: Any) -> None:
        job = self._job_by_address.pop(worker)
        del self._own_status[worker], self.workers[job][worker]
        if not self.workers[job]:
            del self.workers[job]
