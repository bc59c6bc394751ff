"""Dask's scheduler, as our clusters need it."""

import asyncio
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import distributed
from distributed.core import Status
from distributed.scheduler import KilledWorker, TaskState, WorkerState

from daskslurm import text
from daskslurm.process import uptime
from daskslurm.process.background import in_time
from daskslurm.protocol.message import Message
from daskslurm.protocol.roles import Death, Fate, Warn, WorkerRestarted
from daskslurm.runtime import import_paths
from daskslurm.runtime.drain import Drains
from daskslurm.runtime.failing import fail_task
from daskslurm.runtime.members import Members, job_of

# Over UCX a worker would serialise a GPU object to device memory, which a client's TCP comm cannot send.
_HOST_SERIALIZERS = ["dask", "pickle", "error"]
_MOST_TASKS_NAMED = 10
_PATHS_DEADLINE = 5.0  # a busy worker must not keep a client out


def _on_host(serializers: Any) -> list[str]:
    return [name for name in serializers or _HOST_SERIALIZERS if name != "cuda"]


class Scheduler(distributed.Scheduler):
    """Dask shows a server's class name as its type, so ours keep the names of its own."""

    def __init__(
        self, tell_head: Callable[[Message], None], paths: Sequence[str], patience: float, **options: Any
    ) -> None:
        super().__init__(**options)
        self.members = Members(self)
        self.drains = Drains(self, self.members, patience)
        self.tasks_run = self.clients_seen = 0
        self.on_client: Callable[[], None] = lambda: None
        self.forked_modules: Sequence[str] = ()  # every new worker gets them as they were first imported
        self._paths = tuple(paths)
        self._paths_in_use: dict[str, tuple[str, ...]] = {}  # by connected client, the earliest first
        self.close_reason = ""
        self._tell_head = tell_head
        self._paused = uptime.paused()
        self._leaving: set[str] = set()
        self._last_tasks: dict[object, list[TaskState]] = {}  # by the name of a worker that is gone
        self._uncounted: dict[object, WorkerState] = {}  # of those, the ones whose whole job may be gone
        self._died_alone: set[str] = set()
        self._tasks_given_up = 0
        self.handlers["daskslurm_expect_exit"] = self._expect_exit
        self.handlers["daskslurm_suspects"] = self._suspects
        self.add_plugin(_Silences(self, tell_head))
        self.add_plugin(self.members)

    async def add_client(self, comm: Any, client: str, *args: Any, **kwargs: Any) -> None:
        """Returns when the client leaves."""
        try:
            if not client.startswith("Client-worker-"):
                self.clients_seen += 1
                self.on_client()
                await self._share_paths(client, comm.peer_address)
            await super().add_client(comm, client, *args, **kwargs)
        finally:
            self._paths_in_use.pop(client, None)

    async def _share_paths(self, client: str, address: str) -> None:
        """A script that is still connected keeps its modules."""
        own: tuple[str, ...] = await in_time(lambda: import_paths.of_client(address), _PATHS_DEADLINE, ())
        if not own:
            return
        self._paths_in_use[client] = own
        paths = tuple(dict.fromkeys(path for used in self._paths_in_use.values() for path in used))
        if paths == self._paths[: len(paths)]:
            return
        both: list[str] = await in_time(lambda: import_paths.namesakes(paths[0], own[0]), _PATHS_DEADLINE, [])
        if both:
            clash = f"{text.path(paths[0])} and {text.path(own[0])} each have their own {', '.join(text.few(both, 3))}"
            self._tell_head(Warn(f"{clash}, and workers import the first's; rename one, or run the scripts in turn"))
        plugin = import_paths.ImportPaths(paths, self._paths)
        self._paths = tuple(dict.fromkeys([*paths, *self._paths]))
        plugin.setup()
        registering = self.register_worker_plugin(None, pickle.dumps(plugin), plugin.name, idempotent=False)
        await asyncio.wait([asyncio.ensure_future(registering)], timeout=_PATHS_DEADLINE)

    def handle_task_finished(self, *args: Any, **kwargs: Any) -> None:
        self.tasks_run += 1
        super().handle_task_finished(*args, **kwargs)

    def handle_task_erred(self, *args: Any, **kwargs: Any) -> None:
        self.tasks_run += 1
        super().handle_task_erred(*args, **kwargs)

    async def restart_workers(self, *args: Any, stimulus_id: str, **kwargs: Any) -> Any:
        if self.forked_modules and stimulus_id.startswith("client-"):
            cause = f"a restart does not reload {', '.join(self.forked_modules)}: workers keep what --preload imported"
            self.log_event(
                "warn", f"{cause}; to work on a module, leave it out of --preload, or use --start-method spawn"
            )
        return await super().restart_workers(*args, stimulus_id=stimulus_id, **kwargs)

    def _expect_exit(self, worker: str) -> None:
        """We are about to restart this healthy worker, and that must not count against its tasks."""
        self._leaving.add(worker)

    def _suspects(self, name: str) -> list[str]:
        """The tasks that a worker's death counts against."""
        if (address := self.aliases.get(name)) in self.workers:  # its nanny was quicker than its connection
            self._died_alone.add(address)
            return sorted(str(task.key) for task in self.workers[address].processing)
        tasks = self._last_tasks.pop(name, [])
        if worker := self._uncounted.pop(name, None):
            for task in tasks:
                task.suspicious += 1
                if task.suspicious > self.allowed_failures:
                    self._name_task(str(task.key), task.suspicious)
                    fail_task(self, task, KilledWorker(task.key, worker, self.allowed_failures))
        return sorted(str(task.key) for task in tasks)

    async def remove_worker(self, address: str, *, stimulus_id: str, expected: bool = False, close: bool = True) -> Any:
        expected = expected or address in self._leaving
        self._leaving.discard(address)
        if worker := self.workers.get(address):
            tasks = [] if expected else list(worker.processing)
            self._last_tasks.pop(worker.name, None)
            if tasks:
                self._last_tasks[worker.name] = tasks
            alone = address in self._died_alone or stimulus_id.startswith("check-worker-ttl")
            if tasks and job_of(worker) and not alone:  # it counts once its nanny shows that the job lives
                self._uncounted[worker.name], expected = worker.clean(), True
            for task in () if expected else tasks:
                if task.suspicious >= self.allowed_failures:
                    self._name_task(str(task.key), task.suspicious + 1)
        self._died_alone.discard(address)
        return await super().remove_worker(address, stimulus_id=stimulus_id, expected=expected, close=close)

    def _name_task(self, key: str, deaths: int) -> None:
        self._tasks_given_up += 1
        if self._tasks_given_up <= _MOST_TASKS_NAMED:
            self._tell_head(Warn(f"task {key} fails with KilledWorker: {text.count(deaths, 'worker')} died with it"))

    def handle_worker_status_change(self, status: str | Status, worker: str | WorkerState, stimulus_id: str) -> None:
        if state := self.workers.get(worker) if isinstance(worker, str) else worker:
            own = Status[status] if isinstance(status, str) else status
            super().handle_worker_status_change(self.members.shown_status(state, own), state, stimulus_id)

    def decide_worker_non_rootish(self, ts: TaskState) -> WorkerState | None:
        return super().decide_worker_non_rootish(ts) or self.members.draining_home(ts)

    async def scatter(self, data: Any, workers: Any, client: str, broadcast: bool = False, timeout: float = 2) -> Any:
        self.drains.scatters += 1
        try:
            return await super().scatter(data, workers, client, broadcast, timeout)
        except TimeoutError:
            if not self.members.first or self.running:
                raise
            cause = f"no worker has come within {text.duration(timeout)} to take the data"
            raise TimeoutError(f"{cause}; pass scatter a longer timeout, or call wait_for_workers first") from None
        finally:
            self.drains.scatters -= 1

    def _discount_pause(self) -> None:
        """While the job is suspended, no worker is silent and no cluster is idle."""
        pause, self._paused = uptime.paused() - self._paused, uptime.paused()
        if not pause:
            return
        for worker in self.workers.values():
            worker.last_seen += pause
        if self.idle_since:
            self.idle_since += pause

    async def check_worker_ttl(self) -> None:
        self._discount_pause()
        await super().check_worker_ttl()

    def check_idle(self) -> float | None:
        self._discount_pause()
        return super().check_idle()

    async def gather(self, keys: Any, serializers: Any = None) -> Any:
        return await super().gather(keys, serializers=_on_host(serializers))

    async def broadcast(self, *, serializers: Any = None, **kwargs: Any) -> Any:
        return await super().broadcast(serializers=_on_host(serializers), **kwargs)

    async def close(self, timeout: float | None = None, reason: str = "unknown") -> None:
        self.close_reason = self.close_reason or reason
        await super().close(timeout=timeout, reason=reason)


class _Silences(distributed.SchedulerPlugin):
    """A nanny cannot tell a restart for a worker's silence from one that a client asked for."""

    name = "daskslurm-silences"

    def __init__(self, scheduler: Scheduler, tell_head: Callable[[Message], None]) -> None:
        self._workers = scheduler.workers
        self._tell_head = tell_head

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == "scheduler" and isinstance(msg, dict) and msg.get("action") == "worker-ttl-timed-out":
            for address in msg["workers"]:
                self._tell_head(WorkerRestarted(str(self._workers[address].name), Death(Fate.SILENT, limit=msg["ttl"])))
