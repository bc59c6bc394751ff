"""This nanny also reports each death of its worker, and fails if they keep coming with no task to blame."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import distributed
from distributed.core import Status

from daskslurm.process import uptime
from daskslurm.process.strict_preloads import StrictPreloads
from daskslurm.protocol.link import Link
from daskslurm.protocol.roles import Death, DeathCause, Warn, WorkerGivenUp, WorkerRestarted

_MAX_DEATHS = 5
_DEATH_WINDOW = 300.0
_SCHEDULER_TIMEOUT = 30.0


class WorkerKeepsDying(Exception):
    def __init__(self, message: WorkerGivenUp) -> None:
        self.message = message


class Nanny(distributed.Nanny):
    agent: Link
    failure: asyncio.Future[None]
    on_exit: Callable[[Death | None], None]  # It gets None for a worker that was asked to stop.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.preloads = StrictPreloads(self.preloads)
        self.pre_spawn_env = {}  # The fork server's environment already has these variables.
        self._deaths: deque[float] = deque(maxlen=_MAX_DEATHS + 1)
        self._unreported: Death | None = None
        self._exit_expected = self._lost_scheduler = False
        self._last_pid: int | None = None
        self.started_at = self.ended_at = 0.0
        self.make_room: Callable[[Nanny], Awaitable[None]] | None = None  # It frees GPU memory before a restart.
        self.handlers["daskslurm_retiring"] = self._retiring

    @classmethod
    def warn(cls, line: str) -> None:
        cls.agent.send(Warn(line))

    def _retiring(self) -> None:
        self._exit_expected = True

    async def kill(self, timeout: float = 5, reason: str = "nanny-kill") -> None:
        self._exit_expected = self.is_alive()
        await super().kill(timeout, reason)

    async def replace(self, why: Death) -> None:
        """Stop a healthy worker. Dask starts another in its place."""
        self.agent.send(WorkerRestarted(str(self.name), why))
        await self.scheduler.daskslurm_expect_exit(worker=self.worker_address)
        with suppress(TimeoutError):  # The worker has been sent SIGKILL by then.
            await self.kill(reason="daskslurm-replace")

    def close_gracefully(self, reason: str = "nanny-close-gracefully") -> None:
        # After a broken connection, Dask would silently leave the node without this worker.
        self._lost_scheduler = "connection-broken" in reason
        if not self._lost_scheduler and self.status != Status.closing:
            super().close_gracefully(reason)

    def stop(self) -> None:
        """Keep listening until the worker has exited.

        A worker that the scheduler closes calls its nanny first. If Dask had stopped the listener by then, the worker
        would retry until it was killed, and would neither flush its files nor run its atexit handlers.
        """
        if not self.is_alive():  # Otherwise `close` stops the listener in its last step.
            super().stop()

    async def instantiate(self) -> Status:
        try:
            if death := self._unreported:
                self._unreported = None
                await self._report(death)
            if self.make_room and self.ended_at:
                await self.make_room(self)
            if self.ended_at and self.status != Status.running:  # The cluster has stopped meanwhile.
                return self.status
            if not self.is_alive():
                self.started_at = uptime.now()
            status = await super().instantiate()
        except Exception as error:
            self._fail(error)
            raise
        self._last_pid = self.pid
        return status

    def _fail(self, error: Exception) -> None:
        if not self.failure.done():
            self.failure.set_exception(error)

    def _on_worker_exit_sync(self, exitcode: int) -> None:
        self.ended_at = uptime.now()
        if not self._exit_expected and self.status == Status.running:
            self._unreported = self._death(exitcode)
        elif not self._exit_expected and self.status in (Status.init, Status.starting):
            self._fail(WorkerKeepsDying(WorkerGivenUp(self._death(exitcode))))
        self._exit_expected = self._lost_scheduler = False
        self.on_exit(self._unreported)
        super()._on_worker_exit_sync(exitcode)

    def _death(self, exitcode: int) -> Death:
        if self._last_pid and getattr(self.memory_manager, "_last_terminated_pid", None) == self._last_pid:
            return Death(DeathCause.OVER_LIMIT, exitcode, self.memory_manager.memory_limit or 0)
        return Death(DeathCause.CUT_OFF if self._lost_scheduler else DeathCause.EXITED, exitcode)

    async def _report(self, death: Death) -> None:
        """Report a death. One that Dask counts against a task is not counted here, as that task fails in the end."""
        try:
            tasks = await asyncio.wait_for(
                self.scheduler.daskslurm_suspicious_tasks(name=self.name), _SCHEDULER_TIMEOUT
            )
        except OSError:  # A busy scheduler is no reason to fail.
            tasks = ()
        else:
            if not tasks:
                self._count(death)
        self.agent.send(WorkerRestarted(str(self.name), death, tuple(tasks)))

    def _count(self, death: Death) -> None:
        self._deaths.append(uptime.now())
        if len(self._deaths) > _MAX_DEATHS and self._deaths[-1] - self._deaths[0] < _DEATH_WINDOW:
            raise WorkerKeepsDying(WorkerGivenUp(death, len(self._deaths), _DEATH_WINDOW))
