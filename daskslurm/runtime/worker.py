"""Dask's worker, with its HTTP port shut and with handlers for the checks before "ready"."""

import importlib
import inspect
import os
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import distributed
from dask.typing import Key
from distributed.preloading import process_preloads
from distributed.worker_state_machine import FreeKeysEvent, StateMachineEvent

from daskslurm.plan.model import ARENAS
from daskslurm.runtime import batching, mig
from daskslurm.runtime.keeper import Keeper, Keeping
from daskslurm.runtime.strict import StrictPreloads
from daskslurm.runtime.worker_checks import Checks


def _has_setup(module: object) -> bool:
    """One that is written for another of Dask's servers is only imported."""
    setup = getattr(module, "dask_setup", None)
    return callable(setup) and not {"scheduler", "client", "nanny"} & inspect.signature(setup).parameters.keys()


class Worker(distributed.Worker):
    def __init__(
        self,
        *args: Any,
        serve_http: bool,
        imports: Sequence[str],
        cpus: Sequence[int] = (),
        membership: Mapping[str, Any] = {},
        tuning: bool = False,
        keeping: Keeping | None = None,
        **kwargs: Any,
    ) -> None:
        if cpus:  # before any thread, pool or CUDA context exists
            os.sched_setaffinity(0, cpus)
        with suppress(OSError):  # short of memory, the kernel should take a worker: it can be restarted
            Path("/proc/self/oom_score_adj").write_text("800")
        # Dask's log handlers keep standard error, and the agent marks all on standard output as printed.
        sys.stderr = open(1, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
        if keeping and keeping.arenas:  # not for the programs that tasks start
            os.environ.pop(ARENAS, None)
        mig.answer_for_whole_gpus()
        if kwargs.get("protocol") == "ucx":
            from daskslurm.runtime import comm_ucx

            comm_ucx.serve_open_scheme()
        to_set_up = [name for name in imports if name.endswith(".py") or _has_setup(importlib.import_module(name))]
        super().__init__(*args, **kwargs)
        unseen = [name for name in to_set_up if name not in {preload.name for preload in self.preloads}]
        self.preloads = StrictPreloads([*self.preloads, *process_preloads(self, unseen, [[] for _ in unseen])])
        self._serve_http = serve_http
        self.handlers.update(Checks(self).handlers())
        self.handlers["daskslurm_set_resources"] = lambda resources: self.set_resources(**resources)
        self.stream_handlers["daskslurm-give-back"] = self._give_back
        self._membership = membership
        if group := membership.get("group"):
            self.state.total_resources.setdefault(group, self.state.nthreads)
            self.state.available_resources.setdefault(group, self.state.nthreads)
        if tuning:
            batching.send_at_once(self)
        self._keeper = Keeper.start(self, keeping) if keeping else None

    async def execute(self, key: Key, *, stimulus_id: str) -> StateMachineEvent:
        if self._keeper:
            self._keeper.task_starts()
        return await super().execute(key, stimulus_id=stimulus_id)

    async def get_startup_information(self) -> dict[str, Any]:
        return {**await super().get_startup_information(), **self._membership}

    def _give_back(self, keys: Sequence[Key]) -> None:
        """Those of these tasks that have not started, as its job is leaving."""
        stimulus, tasks = f"daskslurm-give-back-{time.time()}", self.state.tasks
        unstarted = [key for key in keys if key in tasks and tasks[key].state in ("waiting", "ready", "constrained")]
        self.handle_stimulus(FreeKeysEvent(keys=unstarted, stimulus_id=stimulus))
        for key in unstarted:
            self.batched_send({"op": "reschedule", "key": key, "stimulus_id": stimulus})

    def start_http_server(self, routes: Any, dashboard_address: Any, *args: Any, **kwargs: Any) -> None:
        if self._serve_http:
            super().start_http_server(routes, dashboard_address, *args, **kwargs)
        else:  # Dask expects a server to exist
            super().start_http_server([], "127.0.0.1:0")
            self.http_server.stop()
            del self.services["dashboard"]  # or the scheduler's pages would link to it

    async def close_gracefully(self, restart: bool | None = None, reason: str = "worker-close-gracefully") -> None:
        """As at the end of its lifetime. The nanny would take the exit for a death."""
        if self.nanny:
            await self.rpc(str(self.nanny)).daskslurm_retiring()
        await super().close_gracefully(restart, reason)
