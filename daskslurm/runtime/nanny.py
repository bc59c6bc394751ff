"""Dask's nanny, which also reports each death, and gives up on a worker that keeps dying of no task."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import distributed
from distributed.core import Status

from daskslurm.process import uptime
from daskslurm.protocol.link import Link
from daskslurm.protocol.roles import Death, Fate, WorkerGivenUp, WorkerRestarted
from daskslurm.runtime.strict import StrictPreloads

MOST_DEATHS, DEATH_WINDOW = 5, 300.0
_SCHEDULER_DEADLINE = 30.0


class GivenUp(Exception):
    def __init__(self, message: WorkerGivenUp) -> None:
        self.message = message


class Nanny(distributed.Nanny):
    agent: Link
    broken: asyncio.Future[None]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.preloads = StrictPreloads(self.preloads)
        self.pre_spawn_env = {}  # the fork server's environment has it all
        self._deaths: deque[float] = deque(maxlen=MOST_DEATHS + 1)
        self._unreported: Death | None = None
        self._dismissed = self._cut_off = False
        self._last_pid: int | None = None
        self.started_at = self.ended_at = 0.0
        self.make_room: Callable[[Nanny], Awaitable[None]] | None = None  # on its GPU, before a restart
        self.handlers["daskslurm_retiring"] = self._retiring

    def _retiring(self) -> None:
        self._dismissed = True

    async def kill(self, timeout: float = 5, reason: str = "nanny-kill") -> None:
        self._dismissed = self.is_alive()
        await super().kill(timeout, reason)

    async def replace(self, why: Death) -> None:
        """Stop a healthy worker. Dask starts another in its place."""
        self.agent.send(WorkerRestarted(str(self.name), why))
        await self.scheduler.daskslurm_expect_exit(worker=self.worker_address)
        with suppress(TimeoutError):  # it has been sent SIGKILL by then
            await self.kill(reason="daskslurm-replace")

    def close_gracefully(self, reason: str = "nanny-close-gracefully") -> None:
        # Dask would leave the node without this worker for good, and tell nobody.
        self._cut_off = "connection-broken" in reason
        if not self._cut_off:
            super().close_gracefully(reason)

    async def instantiate(self) -> Status:
        try:
            if death := self._unreported:
                self._unreported = None
                await self._report(death)
            if self.make_room and self.ended_at:
                await self.make_room(self)
            if self.ended_at and self.status != Status.running:  # the cluster has stopped meanwhile
                return self.status
            if not self.is_alive():
                self.started_at = uptime.now()
            status = await super().instantiate()
        except Exception as error:
            self._give_up(error)
            raise
        self._last_pid = self.pid
        return status

    def _give_up(self, error: Exception) -> None:
        if not self.broken.done():
            self.broken.set_exception(error)

    def _on_worker_exit_sync(self, exitcode: int) -> None:
        self.ended_at = uptime.now()
        if not self._dismissed and self.status == Status.running:
            self._unreported = self._death(exitcode)
        elif not self._dismissed and self.status in (Status.init, Status.starting):
            self._give_up(GivenUp(WorkerGivenUp(self._death(exitcode))))
        self._dismissed = self._cut_off = False
        super()._on_worker_exit_sync(exitcode)

    def _death(self, exitcode: int) -> Death:
        if self._last_pid and getattr(self.memory_manager, "_last_terminated_pid", None) == self._last_pid:
            return Death(Fate.OVER_LIMIT, exitcode, self.memory_manager.memory_limit or 0)
        return Death(Fate.CUT_OFF if self._cut_off else Fate.EXITED, exitcode)

    async def _report(self, death: Death) -> None:
        """A death that Dask counts against a task is the user's to handle: in the end that task fails."""
        try:
            tasks = await asyncio.wait_for(self.scheduler.daskslurm_suspects(name=self.name), _SCHEDULER_DEADLINE)
        except OSError:  # a busy scheduler is no reason to give up
            tasks = ()
        else:
            if not tasks:
                self._count(death)
        self.agent.send(WorkerRestarted(str(self.name), death, tuple(tasks)))

    def _count(self, death: Death) -> None:
        self._deaths.append(uptime.now())
        if len(self._deaths) > MOST_DEATHS and self._deaths[-1] - self._deaths[0] < DEATH_WINDOW:
            raise GivenUp(WorkerGivenUp(death, len(self._deaths), DEATH_WINDOW))
