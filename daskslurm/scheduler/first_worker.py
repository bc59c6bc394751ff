"""Clients that need a worker before they can go on. They ask for one, and wait for as long as one may come.

joblib counts the cluster's threads. If there are none, it gives a probe task 10 s, and counts them again. A job is
rarely that quick. So the probe is answered here, and the second count, which has no time-out, waits for a worker.
"""

import math
from collections.abc import Collection

import distributed
from dask.typing import Key

from daskslurm import text
from daskslurm.polling import poll_async
from daskslurm.process import uptime

_JOBLIB_PROBE = "_joblib_probe_task-"


class FirstWorker:
    def __init__(self, scheduler: distributed.Scheduler) -> None:
        self.expected = False  # A group has a job, or may get one.
        self.waiting = 0  # clients
        self.probes: set[Key] = set()
        self._scheduler = scheduler
        self._joblib_clients: list[str] = []  # that are about to count again

    async def wait(self, client: str, timeout: float, purpose: str) -> None:
        """Wait for a worker, and for no longer than `timeout` once none is expected."""
        began = uptime.now()
        self.waiting += 1
        try:
            async for _ in poll_async(math.inf, longest=0.1):
                if self._scheduler.running:
                    return
                if client not in self._scheduler.clients or (not self.expected and uptime.now() > began + timeout):
                    cause = f"no worker has come within {text.duration(uptime.now() - began)} {purpose}"
                    raise TimeoutError(f"{cause}, and none is on its way; call scale or adapt")
        finally:
            self.waiting -= 1

    def answer_joblib(self, client: str, keys: Collection[Key]) -> bool:
        """Return whether these keys are joblib's probe, and if so, tell the client that it is done."""
        if self._scheduler.running or not self.expected or len(keys) != 1:
            return False
        (key,) = keys
        if not str(key).startswith(_JOBLIB_PROBE):
            return False
        self.probes.add(key)
        self._joblib_clients.append(client)
        self._scheduler.client_send(client, {"op": "key-in-memory", "key": key})
        return True

    async def before_count(self) -> None:
        """Wait for a worker if joblib is about to count. Dask does not say who counts, so any caller waits then."""
        try:
            if self._joblib_clients:
                await self.wait(self._joblib_clients[-1], 0, "for joblib")
        finally:
            self._joblib_clients.clear()
