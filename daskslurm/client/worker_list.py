"""The scheduler's list of workers, kept fresh for a `Cluster`."""

import asyncio
import threading
import time
from contextlib import suppress
from typing import Any

from distributed.core import rpc
from distributed.security import Security
from distributed.utils import LoopRunner
from tornado.ioloop import IOLoop

from daskslurm.client.watch import Watch

_TIMEOUT = 30.0
_WORKERS_A_SECOND = 200  # A large scheduler is asked less often.


class WorkerList:
    """This polls the scheduler, since Dask's stream of worker changes serves only the latest cluster manager."""

    def __init__(self, address: str, loop: IOLoop | None, watch: Watch, security: Security | None) -> None:
        self._runner = LoopRunner(loop=loop)
        self._runner.start()
        self.loop: IOLoop = self._runner.loop
        self.comm = rpc(address, connection_args=(security or Security()).get_connection_args("client"))
        self.info: dict[str, Any] | None = None  # None while the scheduler does not answer
        self.asked_at = 0.0  # when the question was put that `info` answers
        self.answered = threading.Event()  # for the first time
        self._watch = watch
        self._is_tls = address.startswith("tls:")
        self._closed = False
        self._wanted = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._ended = threading.Event()
        self.loop.add_callback(self._follow)

    async def _follow(self) -> None:
        self._task = asyncio.current_task()
        with suppress(asyncio.CancelledError):
            while not self._closed and not self._watch.ended:
                asked_at = time.monotonic()
                self.info = await self._ask()
                self.asked_at = asked_at
                self.answered.set()
                pause = max(1, len((self.info or {}).get("workers", ())) / _WORKERS_A_SECOND)
                await asyncio.sleep(pause / 10)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._wanted.wait(), pause)
                self._wanted.clear()
        self._watch.unreachable = False
        await self.comm.close_rpc()
        self._ended.set()

    async def _ask(self) -> dict[str, Any] | None:
        if self.lacks_certificate and (clients := self._watch.clients()):  # It may have been passed only to a client.
            self.comm.connection_args = clients[0].connection_args
        info = None
        if not self.lacks_certificate:
            with suppress(OSError):
                info = await asyncio.wait_for(self.comm.identity(n_workers=-1), _TIMEOUT)
            self._watch.unreachable = info is None
        return info

    @property
    def lacks_certificate(self) -> bool:
        return self._is_tls and not self.comm.connection_args.get("ssl_context")

    def refresh_soon(self) -> None:
        self.loop.add_callback(self._wanted.set)

    def _cancel(self) -> None:
        if self._task:
            self._task.cancel()

    def close(self) -> None:
        """Stop polling. Any thread may call this, and it does not wait."""
        if self._closed:
            return
        self._closed = True

        def stop() -> None:
            self._ended.wait(_TIMEOUT)
            self._runner.stop()

        with suppress(RuntimeError):  # The loop has closed, or Python is exiting.
            self.loop.add_callback(self._cancel)
            threading.Thread(target=stop, daemon=True).start()
