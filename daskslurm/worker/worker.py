"""This worker closes its HTTP port, and has handlers for the checks before the cluster is ready."""

import asyncio
import inspect
import os
import resource
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import distributed
from dask.typing import Key
from distributed.comm.core import CommClosedError, connect
from distributed.core import send_recv
from distributed.preloading import process_preloads
from distributed.worker_state_machine import FreeKeysEvent, StateMachineEvent

from daskslurm.imports import own_modules
from daskslurm.plan.model import ARENAS
from daskslurm.process import orphans
from daskslurm.process.importing import require
from daskslurm.process.strict_preloads import StrictPreloads
from daskslurm.worker import mig, netcdf, timers
from daskslurm.worker.checks import Checks
from daskslurm.worker.memory_reuse import MemoryReuse, ReuseOptions, uses_glibc_malloc

_BRIEF_PROGRAMS = 0.05  # seconds of CPU, in which programs cannot have filled much memory
# Beside a task that holds the GIL, the event loop waits this long after each read or write. Python's own is 5 ms.
_SWITCH_INTERVAL = 0.001


def _has_setup(name: str) -> bool:
    """Return whether the module has a `dask_setup` for workers. Any other module is only imported."""
    setup = getattr(require(name, "correct --preload, or install the module"), "dask_setup", None)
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
        reuse: ReuseOptions | None = None,
        **kwargs: Any,
    ) -> None:
        if cpus:  # This must come before any thread, pool or CUDA context exists.
            os.sched_setaffinity(0, cpus)
        with suppress(OSError):  # When memory runs out, the kernel should kill a worker, which can be restarted.
            Path("/proc/self/oom_score_adj").write_text("800")
        # Dask's log handlers keep standard error, and the agent marks all on standard output as printed.
        sys.stderr = open(1, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
        if reuse and reuse.has_one_arena:  # The programs that tasks start must not inherit the variable.
            os.environ.pop(ARENAS, None)
        mig.patch_memory_query()
        if kwargs.get("protocol") == "ucx":
            from daskslurm.comm import ucx

            ucx.serve_open_scheme()
        orphans.mark_descendants()
        self._loop_for_imports = asyncio.get_running_loop()
        self._unreported_imports: list[tuple[str, ...]] | None = []  # It is None once the worker has registered.
        self._program_memory = 0
        self._cpu_of_start = 0.0
        own_modules.ImportRecorder(self._imported)
        to_set_up = [name for name in imports if name.endswith(".py") or _has_setup(name)]
        with timers.config_for_loop_profiler() if tuning else nullcontext():
            super().__init__(*args, **kwargs)
        unseen = [name for name in to_set_up if name not in {one.name for one in self.preloads}]
        self.preloads = StrictPreloads([*self.preloads, *process_preloads(self, unseen, [[] for _ in unseen])])
        self._serve_http = serve_http
        self._xarray_is_patched = False
        self.handlers.update(Checks(self).handlers())
        self.handlers["daskslurm_set_resources"] = lambda resources: self.set_resources(**resources)
        self.handlers["daskslurm_can_load"] = self._can_load
        self.stream_handlers["daskslurm-reschedule"] = self._reschedule
        self._membership = membership
        if group := membership.get("group"):
            self.state.total_resources.setdefault(group, self.state.nthreads)
            self.state.available_resources.setdefault(group, self.state.nthreads)
        if tuning:
            self.batched_stream.interval = 0  # `scheduler/tuning.py` says why.
            sys.setswitchinterval(min(sys.getswitchinterval(), _SWITCH_INTERVAL))
        self._timers = timers.TaskTimers(self) if tuning else None
        self._memory_reuse = MemoryReuse(self, reuse) if reuse and uses_glibc_malloc() else None
        self._transitions_at_heartbeat = self._transitions_when_idle = -1

    async def heartbeat(self) -> None:
        """Also pause the timers and trim the heap, once nothing has happened since the last heartbeat."""
        transitions = self.state.transition_counter
        is_idle = not self.active_keys and transitions == self._transitions_at_heartbeat
        if is_idle and transitions != self._transitions_when_idle:
            self._transitions_when_idle = transitions
            if self._timers:
                self._timers.pause()
            if self._memory_reuse:
                self._memory_reuse.trim()
        self._transitions_at_heartbeat = transitions
        await super().heartbeat()

    async def execute(self, key: Key, *, stimulus_id: str) -> StateMachineEvent:
        if self._timers:
            self._timers.resume()
        self._patch_xarray()
        try:
            return await super().execute(key, stimulus_id=stimulus_id)
        finally:
            self._patch_xarray()  # The task may have imported xarray.
            self._report_programs()

    def _patch_xarray(self) -> None:
        self._xarray_is_patched = self._xarray_is_patched or netcdf.close_files_between_tasks(self.executor)

    async def start_unsafe(self) -> Any:
        await super().start_unsafe()
        early = self._unreported_imports
        self._unreported_imports = None
        self.batched_send({"op": "daskslurm-imported", "modules": early})
        self._cpu_of_start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        return self

    def _imported(self, *module: str) -> None:
        """Tell the scheduler of one of the user's modules. Any thread may have imported it."""
        if self._unreported_imports is not None:
            self._unreported_imports.append(module)
            return
        with suppress(RuntimeError):  # The loop has closed.
            message = {"op": "daskslurm-imported", "modules": [module]}
            self._loop_for_imports.call_soon_threadsafe(self.batched_send, message)

    def _report_programs(self) -> None:
        """Tell the scheduler the peak memory of the programs that tasks have run, which sampling can miss."""
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        # The kernel gives a program at least the worker's own size, however little it took.
        if used.ru_maxrss * 1024 > self._program_memory and sum(used[:2]) > self._cpu_of_start + _BRIEF_PROGRAMS:
            self._program_memory = used.ru_maxrss * 1024
            self.batched_send({"op": "daskslurm-program-ended", "memory": self._program_memory})

    async def get_startup_information(self) -> dict[str, Any]:
        return {**await super().get_startup_information(), **self._membership}

    def _reschedule(self, keys: Sequence[Key]) -> None:
        """Send the tasks that have not started back to the scheduler, since this worker's job is leaving."""
        stimulus = f"daskslurm-reschedule-{time.time()}"
        tasks = self.state.tasks
        unstarted = [key for key in keys if key in tasks and tasks[key].state in ("waiting", "ready", "constrained")]
        self.handle_stimulus(FreeKeysEvent(keys=unstarted, stimulus_id=stimulus))
        for key in unstarted:
            self.batched_send({"op": "reschedule", "key": key, "stimulus_id": stimulus})

    async def _can_load(self, holders: Sequence[tuple[Key, str]]) -> list[bool | None]:
        """Fetch each result and drop it again. The answer is None for one that its worker has not sent."""
        return [await self._try_to_load(key, holder) for key, holder in holders]

    async def _try_to_load(self, key: Key, holder: str) -> bool | None:
        try:  # A failed load leaves its connection in the middle of an exchange, so that is not one of the pool's.
            comm = await connect(holder, **self.connection_args)
        except OSError:
            return None
        try:  # Device memory must not be sent as it is to a process that may have no GPU.
            reply = await send_recv(comm, op="get_data", keys=[key], serializers=["dask", "pickle", "error"])
            if reply["status"] != "OK":
                return None
            await comm.write("OK")
            await comm.close()
            return True if key in reply["data"] else None
        except CommClosedError:
            return None
        except Exception:  # Each GPU library has errors of its own.
            return False
        finally:
            comm.abort()

    def start_http_server(self, routes: Any, dashboard_address: Any, *args: Any, **kwargs: Any) -> None:
        if self._serve_http:
            super().start_http_server(routes, dashboard_address, *args, **kwargs)
        else:  # Dask expects a server to exist.
            super().start_http_server([], "127.0.0.1:0")
            self.http_server.stop()
            del self.services["dashboard"]  # Otherwise the scheduler's pages would link to it.

    async def close_gracefully(self, restart: bool | None = None, reason: str = "worker-close-gracefully") -> None:
        """Tell the nanny first, which would otherwise report the end of the worker's lifetime as a death."""
        if self.nanny:
            await self.rpc(str(self.nanny)).daskslurm_retiring()
        await super().close_gracefully(restart, reason)
