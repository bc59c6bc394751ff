"""This scheduler adds draining, checks of the clients' modules, and reports to the head."""

from collections.abc import Callable, Sequence
from typing import Any

import distributed
from dask.typing import Key
from distributed.core import Status, error_message
from distributed.scheduler import KilledWorker, TaskState, WorkerState

from daskslurm import text
from daskslurm.process import uptime
from daskslurm.process.optional import optional
from daskslurm.protocol.message import Message
from daskslurm.protocol.roles import Death, DeathCause, Warn, WorkerRestarted
from daskslurm.scheduler import gpu_graphs
from daskslurm.scheduler.client_code import ClientCode
from daskslurm.scheduler.drain import Drains
from daskslurm.scheduler.failing import fail_task
from daskslurm.scheduler.first_worker import FirstWorker
from daskslurm.scheduler.jobs import JobWorkers, job_of
from daskslurm.scheduler.journal import Recorder

# Over UCX a worker would serialise a GPU object to device memory, which a client's TCP comm cannot send.
_HOST_SERIALIZERS = ["dask", "pickle", "error"]


def _on_host(serializers: Any) -> list[str]:
    return [name for name in serializers or _HOST_SERIALIZERS if name != "cuda"]


class Scheduler(distributed.Scheduler):
    """Dask shows a server's class name as its type, so ours keep the names of its own."""

    def __init__(
        self, send_to_head: Callable[[Message], None], paths: Sequence[str], node_timeout: float, **options: Any
    ) -> None:
        super().__init__(**options)
        self.jobs = JobWorkers(self)
        self.drains = Drains(self, self.jobs, node_timeout)
        self.first_worker = FirstWorker(self)
        self.journal = Recorder(self)
        self._code = ClientCode(self, paths, self.warn)
        self.close_reason = ""
        self._send_to_head = send_to_head
        self._paused = uptime.paused()
        self._leaving: set[str] = set()
        self._last_tasks: dict[object, list[TaskState]] = {}  # by the name of a worker that is gone
        self._uncounted: dict[object, WorkerState] = {}  # These are the workers whose whole job may be gone.
        self._died_alone: set[str] = set()
        self.handlers["ncores"] = self._count_threads
        self.handlers["daskslurm_expect_exit"] = self._expect_exit
        self.handlers["daskslurm_suspicious_tasks"] = self._suspicious_tasks
        self.handlers["daskslurm_cpu_use"] = self.journal.cpu_reported
        self.stream_handlers["daskslurm-imported"] = self._code.record
        self.stream_handlers["daskslurm-program-ended"] = self.journal.program_ended
        self.add_plugin(self.journal)
        self.add_plugin(self._code)
        self.add_plugin(_WorkerTimeouts(self, send_to_head))
        self.add_plugin(self.jobs)

    def warn(self, line: str) -> None:
        self._send_to_head(Warn(line))

    async def add_client(self, comm: Any, client: str, *args: Any, **kwargs: Any) -> None:
        """Serve a client until it disconnects."""
        try:
            if not client.startswith("Client-worker-"):
                self.journal.client_connected()
                with optional("checking a client's modules", self.warn):
                    await self._code.prepare_for(client, comm.peer_address)
            await super().add_client(comm, client, *args, **kwargs)
        finally:
            self._code.forget(client)

    async def update_graph(self, client: str, expr_ser: Any, keys: Any, *args: Any, **kwargs: Any) -> None:
        if self.first_worker.answer_joblib(client, keys):
            return
        refusal = await self._code.check_graph(client, expr_ser.frames)
        if not refusal and self.jobs.first and not self.jobs.first.host_has_gpu:
            expr_ser, refusal = gpu_graphs.read(expr_ser)
        if not refusal:
            await super().update_graph(client, expr_ser, keys, *args, **kwargs)
            return
        error = error_message(RuntimeError(f"daskslurm: {refusal}"))
        erred = {"op": "task-erred", "exception": error["exception"], "traceback": error["traceback"]}
        for key in keys:  # Another client may have a task of the same key, so only this one is told.
            self.client_send(client, erred | {"key": key})

    def handle_task_finished(self, key: Key, worker: str, stimulus_id: str, **message: Any) -> None:
        if (task := self.tasks.get(key)) and (state := task.processing_on) and state.address == worker:
            self.journal.task_ran(task, state, message.get("startstops", ()))
        super().handle_task_finished(key, worker, stimulus_id, **message)

    def handle_task_erred(self, key: Key, stimulus_id: str, **message: Any) -> None:
        task = self.tasks.get(key)
        worker = task and task.processing_on
        super().handle_task_erred(key, stimulus_id, **message)
        if task and worker and worker.address == message.get("worker"):
            self.journal.task_ran(task, worker, message.get("startstops", ()))
            self.journal.task_raised(task, worker)

    def heartbeat_worker(self, *, address: str, metrics: Any, **message: Any) -> Any:
        if worker := self.workers.get(address):
            with optional("reading a worker's figures", self.warn):
                self.journal.worker_reported(worker, metrics["digests_total_since_heartbeat"])
        return super().heartbeat_worker(address=address, metrics=metrics, **message)

    def _expect_exit(self, worker: str) -> None:
        """Note that a healthy worker is about to be restarted, which must not count against its tasks."""
        self._leaving.add(worker)

    def _suspicious_tasks(self, name: str) -> list[str]:
        """Return the tasks that a worker's death counts against."""
        # The nanny has called before the connection was seen to close.
        if (address := self.aliases.get(name)) in self.workers:
            self._died_alone.add(address)
            return sorted(str(task.key) for task in self.workers[address].processing)
        tasks = self._last_tasks.pop(name, [])
        if worker := self._uncounted.pop(name, None):
            for task in tasks:
                task.suspicious += 1
                task.prefix.suspicious += 1
                if task.suspicious > self.allowed_failures:
                    self._report_killed_task(task, worker, task.suspicious)
                    fail_task(self, task, KilledWorker(task.key, worker, self.allowed_failures))
        return sorted(str(task.key) for task in tasks)

    async def remove_worker(self, address: str, *, stimulus_id: str, expected: bool = False, close: bool = True) -> Any:
        expected = expected or address in self._leaving
        self._leaving.discard(address)
        if worker := self.workers.get(address):
            if not expected:
                self.journal.worker_died(worker)
            tasks = [] if expected else list(worker.processing)
            self._last_tasks.pop(worker.name, None)
            if tasks:
                self._last_tasks[worker.name] = tasks
            alone = address in self._died_alone or stimulus_id.startswith("check-worker-ttl")
            if tasks and job_of(worker) and not alone:  # The death counts once the nanny shows that the job is alive.
                self._uncounted[worker.name] = worker.clean()
                expected = True
            for task in () if expected else tasks:
                if task.suspicious >= self.allowed_failures:
                    self._report_killed_task(task, worker, task.suspicious + 1)
        self._died_alone.discard(address)
        proxies = self._forget_proxies(worker) if worker else []
        result = await super().remove_worker(address, stimulus_id=stimulus_id, expected=expected, close=close)
        for caller, key in proxies:
            if caller in self.workers:
                self.worker_send(caller, {"op": "free-keys", "keys": [key], "stimulus_id": stimulus_id})
        return result

    def _forget_proxies(self, worker: WorkerState) -> list[tuple[str, Key]]:
        """Stop counting proxies as copies of the worker's actors, or their callers would hang. Return the proxies."""
        proxies = [(actor, caller) for actor in worker.actors for caller in (actor.who_has or set()) - {worker}]
        for actor, caller in proxies:
            self.remove_replica(actor, caller)
        return [(caller.address, actor.key) for actor, caller in proxies]

    def _report_killed_task(self, task: TaskState, worker: WorkerState, deaths: int) -> None:
        exception = f"KilledWorker: {text.count(deaths, 'worker')} died with it"
        self.journal.task_failed(task, worker, exception)

    def handle_worker_status_change(self, status: str | Status, worker: str | WorkerState, stimulus_id: str) -> None:
        if state := self.workers.get(worker) if isinstance(worker, str) else worker:
            own = Status[status] if isinstance(status, str) else status
            super().handle_worker_status_change(self.jobs.effective_status(state, own), state, stimulus_id)

    def decide_worker_non_rootish(self, ts: TaskState) -> WorkerState | None:
        return super().decide_worker_non_rootish(ts) or self.jobs.draining_worker_for(ts)

    async def scatter(self, data: Any, workers: Any, client: str, broadcast: bool = False, timeout: float = 2) -> Any:
        if self.jobs.first and workers is None:
            await self.first_worker.wait(client, timeout, "to take the data")
        self.drains.scatters += 1
        try:
            return await super().scatter(data, workers, client, broadcast, timeout)
        finally:
            self.drains.scatters -= 1

    async def _count_threads(self, workers: Any = None) -> Any:
        await self.first_worker.before_count()
        return self.get_ncores(workers)

    def _discount_pause(self) -> None:
        """Keep the time for which the job was suspended out of the worker and idle time-outs."""
        total = uptime.paused()
        pause = total - self._paused
        self._paused = total
        if not pause:
            return
        for worker in self.workers.values():
            worker.last_seen += pause
        if self.idle_since:
            self.idle_since += pause

    async def check_worker_ttl(self) -> None:
        self._discount_pause()
        self.jobs.keep_suspended_alive()
        await super().check_worker_ttl()

    def check_idle(self) -> float | None:
        self._discount_pause()
        return super().check_idle()

    async def gather(self, keys: Any, serializers: Any = None) -> Any:
        if probes := self.first_worker.probes.intersection(keys):
            self.first_worker.probes -= probes
            return {"status": "OK", "data": dict.fromkeys(probes)}
        return await super().gather(keys, serializers=_on_host(serializers))

    async def broadcast(self, *, msg: Any, serializers: Any = None, **kwargs: Any) -> Any:
        if msg.get("op") == "run" and (refusal := self._code.check_run([msg["function"], msg.get("args") or b""])):
            raise RuntimeError(f"daskslurm: {refusal}")
        return await super().broadcast(msg=msg, serializers=_on_host(serializers), **kwargs)

    async def close(self, timeout: float | None = None, reason: str = "unknown") -> None:
        self.close_reason = self.close_reason or reason
        await super().close(timeout=timeout, reason=reason)


class _WorkerTimeouts(distributed.SchedulerPlugin):
    """Reports restarts for `worker-ttl`, which a nanny cannot tell from those that a client asked for."""

    name = "daskslurm-worker-timeouts"

    def __init__(self, scheduler: Scheduler, send_to_head: Callable[[Message], None]) -> None:
        self._workers = scheduler.workers
        self._send_to_head = send_to_head

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == "scheduler" and isinstance(msg, dict) and msg.get("action") == "worker-ttl-timed-out":
            for address in msg["workers"]:
                self._send_to_head(
                    WorkerRestarted(str(self._workers[address].name), Death(DeathCause.SILENT, limit=msg["ttl"]))
                )
