"""The scheduler's process."""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import distributed
from distributed.security import Security

from daskslurm import text
from daskslurm.errors import Status
from daskslurm.link import Link, Message
from daskslurm.runtime import dashboard
from daskslurm.runtime.scheduler_checks import Checks
from daskslurm.runtime.spec import SCHEDULER, Spec
from daskslurm.runtime.strict import StrictPreloads

# Over UCX a worker would serialise a GPU object to device memory, which a client's TCP comm cannot send.
_HOST_SERIALIZERS = ["dask", "pickle", "error"]
_WORKERS_FIRST, _CLOSE_DEADLINE = 0.5, 2.0


def _on_host(serializers: Any) -> list[str]:
    return [name for name in serializers or _HOST_SERIALIZERS if name != "cuda"]


class Scheduler(distributed.Scheduler):
    """Dask shows a server's class name as its type, so ours keep the names of its own."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.close_reason = ""
        self._leaving: set[str] = set()
        self.handlers["daskslurm_expect_exit"] = self._expect_exit

    def _expect_exit(self, worker: str) -> None:
        """We are about to restart this healthy worker, and that must not count against its tasks."""
        self._leaving.add(worker)

    async def remove_worker(self, address: str, *, stimulus_id: str, expected: bool = False, close: bool = True) -> Any:
        expected = expected or address in self._leaving
        self._leaving.discard(address)
        return await super().remove_worker(address, stimulus_id=stimulus_id, expected=expected, close=close)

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

    def __init__(self, scheduler: Scheduler, agent: Link) -> None:
        self._workers = scheduler.workers
        self._agent = agent

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == "scheduler" and isinstance(msg, dict) and msg.get("action") == "worker-ttl-timed-out":
            how = f"was silent for over {text.duration(msg['ttl'])} (Dask's worker-ttl)"
            for address in msg["workers"]:
                self._agent.send("restarted", worker=self._workers[address].name, how=how, code=0)


class Service:
    """Does what the head asks of the scheduler."""

    def __init__(self, scheduler: Scheduler, spec: Spec, agent: Link) -> None:
        self._scheduler = scheduler
        self._spec = spec
        self._agent = agent
        self._checks = Checks(scheduler, spec.patience)
        self._tasks: set[asyncio.Task[None]] = set()
        self._dasks_idle_timeout, scheduler.idle_timeout = scheduler.idle_timeout, None  # not while it starts
        self._most_on_disk = 0
        scheduler.add_plugin(_Silences(scheduler, agent))
        self._gpu_total, self._gpu_samples = 0.0, 0

    def spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._agent.send("failed", cause=f"the scheduler failed: {error!r}", fix="", status=Status.DIED)

    async def handle(self, message: Message) -> None:
        scheduler = self._scheduler
        match message["kind"]:
            case "verify":
                self._agent.send("verified", findings=await self._checks.verify(message["probes"]))
            case "measure":
                self._agent.send("measured", links=await self._checks.measure(message["links"]))
            case "ready":
                if message["serving"]:  # a command may be busy with work of its own
                    scheduler.idle_since, scheduler.idle_timeout = (
                        None,
                        message["idle_timeout"] or self._dasks_idle_timeout,
                    )
                await self._watch()
            case "drop":
                for address in [scheduler.aliases[name] for name in message["workers"] if name in scheduler.aliases]:
                    await scheduler.remove_worker(address, stimulus_id=f"node-lost-{time.time()}", expected=True)
            case "snapshot":
                workers = scheduler.workers.values()
                self._agent.send(
                    "snapshot",
                    workers=len(workers),
                    memory_used=sum(worker.metrics.get("memory", 0) for worker in workers),
                    memory_limit=sum(worker.memory_limit for worker in workers),
                )

    async def _watch(self) -> None:
        scheduler, starved = self._scheduler, 0
        while starved < self._spec.patience:
            await asyncio.sleep(1)
            self._sample()
            waiting = scheduler.unrunnable or scheduler.queued
            starved = starved + 1 if waiting and not scheduler.workers else 0
        cause = "tasks are waiting, and no worker is left"
        self._agent.send("failed", cause=cause, fix="see the logs for why they closed", status=Status.DIED)

    def _sample(self) -> None:
        metrics = [worker.metrics for worker in self._scheduler.workers.values()]
        on_disk = sum(one.get("spilled_bytes", {}).get("disk", 0) for one in metrics)
        self._most_on_disk = max(self._most_on_disk, on_disk)
        for use in (one.get("gpu_utilization") for one in metrics):
            if use is not None:
                self._gpu_total += use / 100
                self._gpu_samples += 1

    def usage(self) -> dict[str, float | None]:
        self._sample()
        written = sum(
            amount
            for key, amount in self._scheduler.cumulative_worker_metrics.items()
            if isinstance(key, tuple) and key[-2:] == ("disk-write", "bytes") and "p2p" not in key
        )
        gpu_use = self._gpu_total / self._gpu_samples if self._gpu_samples else None
        return {"spilled": max(written, self._most_on_disk), "gpu_use": gpu_use}


async def serve(spec: Spec, agent: Link, security: Security) -> None:
    hosts = list(dict.fromkeys([spec.shared.published_address, spec.node.address]))
    options: dict[str, Any] = {"port": 0, "dashboard_address": f"{hosts[0]}:0"} | spec.children[SCHEDULER].options
    options |= {"host": hosts, "protocol": [spec.shared.protocol] * len(hosts), "security": security}
    if not isinstance(options["port"], list):
        options["port"] = [options["port"]] * len(hosts)
    pages = options.pop("dashboard", True)
    scheduler = Scheduler(dashboard=False, **options)
    scheduler.preloads = StrictPreloads(scheduler.preloads)
    prefix = options.get("http_prefix", "/")
    dashboard.install(scheduler, spec.token, prefix, pages)
    service = Service(scheduler, spec, agent)
    await scheduler
    agent.send(
        "listening",
        id=scheduler.id,
        address=scheduler.listeners[0].contact_address,
        fast_address=scheduler.listeners[-1].contact_address,
        dashboard_port=scheduler.service_ports["dashboard"],
        dashboard_path=f"/{prefix.strip('/')}/status".replace("//", "/"),
    )
    if spec.shared.worker_protocol.startswith("ucx"):
        from daskslurm.runtime import comm_ucx, ucx_requests

        comm_ucx.serve_open_scheme()
        ucx_requests.start_ucx()  # it stalls the scheduler, so do it while the workers start

    # Dask's own watch on workers runs in this loop, and nothing else would notice it stand still.
    if scheduler.worker_ttl:
        agent.keep_alive(spec.patience, expect_beats=False)
        agent.send("beating", timeout=max(scheduler.worker_ttl, spec.patience))

    async def report_close() -> None:
        await scheduler.finished()
        agent.send("closed", idle="idle-timeout" in scheduler.close_reason and scheduler.idle_timeout)

    service.spawn(report_close())
    async for message in agent:
        if message["kind"] == "stop":
            break
        service.spawn(service.handle(message))
    agent.send("usage", **service.usage())
    give_up = time.monotonic() + _WORKERS_FIRST
    while scheduler.workers and time.monotonic() < give_up:  # or each would log a broken connection
        await asyncio.sleep(0.01)
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.shield(scheduler.close(reason="the cluster is stopping")), _CLOSE_DEADLINE)
