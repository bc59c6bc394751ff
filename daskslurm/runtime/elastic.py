"""What the head asks of the scheduler about the jobs that join and leave."""

import asyncio
from collections.abc import Callable

from daskslurm.process import uptime
from daskslurm.protocol import roles
from daskslurm.protocol.message import Message
from daskslurm.runtime import demand, private_names, shuffles
from daskslurm.runtime.failing import fail_task
from daskslurm.runtime.members import has_resources, is_pinned
from daskslurm.runtime.private_names import Use
from daskslurm.runtime.scheduler import Scheduler

_DEMAND_EVERY = 0.2
_SHARE_OF_TIME = 0.02  # that measuring the demand may take of the scheduler


class Elasticity:
    def __init__(self, scheduler: Scheduler, tell_head: Callable[[Message], None]) -> None:
        self._scheduler = scheduler
        self._tell_head = tell_head
        self._drains: dict[str, asyncio.Task[roles.Drained]] = {}

    async def handle(self, message: Message) -> None:
        scheduler = self._scheduler
        match message:
            case roles.Elastic():
                scheduler.members.become_elastic(message)
                if warning := private_names.warning(Use.SHUFFLES, "a shuffle may hold up a job that leaves"):
                    self._tell_head(roles.Warn(warning))
                else:
                    shuffles.keep_to_members(scheduler, scheduler.members)
                await self._report_demand()
            case roles.Admit(job):
                self._call_off(job)
                scheduler.members.admit(job)
            case roles.Drain(job):
                self._call_off(job)
                drain = self._drains[job] = asyncio.create_task(scheduler.drains.drain(message))
                self._tell_head(await drain)
            case roles.DropJob(job):
                self._call_off(job)
                await scheduler.members.drop(job)
            case roles.FailWaiting(resources, cause, fix):
                self._fail_waiting(resources, RuntimeError(f"{cause}; {fix}"))
            case roles.WarnClients(line):
                scheduler.log_event("warn", f"daskslurm: {line}")

    def _fail_waiting(self, resources: tuple[str, ...], error: Exception) -> None:
        scheduler = self._scheduler
        staying = [worker for worker in scheduler.workers.values() if not scheduler.members.is_held(worker)]
        kinds = {tuple(worker.resources.items()): worker for worker in staying}.values()
        for task in [*scheduler.unrunnable, *(() if staying else scheduler.queued)]:
            if demand.resources_of(task) != resources or is_pinned(task):
                continue
            if not any(has_resources(worker, task) for worker in kinds):
                fail_task(scheduler, task, error)

    def _call_off(self, job: str) -> None:
        if drain := self._drains.pop(job, None):
            drain.cancel()

    async def _report_demand(self) -> None:
        scheduler, reported = self._scheduler, None
        while True:
            began = uptime.now()
            if (found := demand.measure(scheduler, scheduler.members, bool(scheduler.drains.scatters))) != reported:
                self._tell_head(reported := found)
            await asyncio.sleep(max(_DEMAND_EVERY, (uptime.now() - began) / _SHARE_OF_TIME))
