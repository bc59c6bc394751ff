"""The scheduler handles the head's requests about the jobs that join and leave."""

import asyncio
from collections.abc import Callable

import dask

from daskslurm import compat
from daskslurm.compat import Feature
from daskslurm.process import uptime
from daskslurm.process.optional import optional
from daskslurm.protocol import roles
from daskslurm.protocol.message import Message
from daskslurm.scheduler import demand, resources, shuffles
from daskslurm.scheduler.failing import fail_task
from daskslurm.scheduler.jobs import has_resources, is_pinned
from daskslurm.scheduler.scheduler import Scheduler

_DEMAND_EVERY = 0.2
_SHARE_OF_TIME = 0.02  # Measuring the demand may take this share of the scheduler's time.


class ScalingHandler:
    def __init__(self, scheduler: Scheduler, send_to_head: Callable[[Message], None]) -> None:
        self._scheduler = scheduler
        self._send_to_head = send_to_head
        self._drains: dict[str, asyncio.Task[roles.Drained]] = {}

    async def handle(self, message: Message) -> None:
        scheduler = self._scheduler
        match message:
            case roles.EnableScaling():
                scheduler.jobs.enable_scaling(message)
                if warning := compat.warning(Feature.SHUFFLES, "a shuffle may hold up a job that leaves"):
                    scheduler.warn(warning)
                else:
                    shuffles.restrict_to_staying_workers(scheduler, scheduler.jobs)
                await self._report_demand()
            case roles.Admit(job):
                self._cancel_drain(job)
                scheduler.jobs.admit(job)
            case roles.Drain(job):
                self._cancel_drain(job)
                drain = self._drains[job] = asyncio.create_task(self._drain(message))
                self._send_to_head(await drain)
            case roles.DropJob(job):
                self._cancel_drain(job)
                await scheduler.jobs.drop(job)
            case roles.JobSuspended(job, value):
                scheduler.jobs.set_suspended(job, value)
            case roles.SetTargetDuration(seconds):
                dask.config.set({"distributed.adaptive.target-duration": seconds})
            case roles.ExpectWorkers(value):
                scheduler.first_worker.expected = value
            case roles.FailWaiting(names, cause, fix):
                self._fail_waiting(names, RuntimeError(f"{cause}; {fix}"))
            case roles.WarnClients(line):
                scheduler.log_event("warn", f"daskslurm: {line}")

    async def _drain(self, request: roles.Drain) -> roles.Drained:
        """Drain a job. The head waits for an answer, so it gets one even after an error."""
        scheduler = self._scheduler
        with optional("draining a job", scheduler.warn):
            return await scheduler.drains.drain(request)
        if request.forced:
            await scheduler.jobs.drop(request.job)
            return roles.Drained(request.job, request.number, loss="its results could not be handed over")
        scheduler.jobs.admit(request.job)
        return roles.Drained(request.job, request.number, obstacle="its results could not be handed over")

    def _fail_waiting(self, names: tuple[str, ...], error: Exception) -> None:
        scheduler = self._scheduler
        staying = [worker for worker in scheduler.workers.values() if not scheduler.jobs.is_held(worker)]
        kinds = {tuple(worker.resources.items()): worker for worker in staying}.values()
        for task in [*scheduler.unrunnable, *(() if staying else scheduler.queued)]:
            if demand.resources_of(task) != names or is_pinned(task):
                continue
            if not any(has_resources(worker, task) for worker in kinds):
                fail_task(scheduler, task, error)

    def _cancel_drain(self, job: str) -> None:
        if drain := self._drains.pop(job, None):
            drain.cancel()

    async def _report_demand(self) -> None:
        scheduler = self._scheduler
        reported = None
        while True:
            began = uptime.now()
            with optional("measuring the demand for workers", scheduler.warn):
                found = demand.measure(
                    scheduler, scheduler.jobs, scheduler.drains.loadable, bool(scheduler.first_worker.waiting)
                )
                if found != reported:
                    reported = found
                    self._send_to_head(found)
            with optional("moving tasks to free resources", scheduler.warn):
                resources.spread_waiting_tasks(scheduler)
            await asyncio.sleep(max(_DEMAND_EVERY, (uptime.now() - began) / _SHARE_OF_TIME))
