"""The scheduler's process."""

import asyncio
import resource
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import dask
from distributed.security import Security

from daskslurm.errors import Status
from daskslurm.protocol import roles
from daskslurm.protocol.hellos import Load
from daskslurm.protocol.link import Link
from daskslurm.protocol.message import Beat, Message
from daskslurm.protocol.session import BEATS
from daskslurm.runtime import batching, dashboard, keywords
from daskslurm.runtime.elastic import Elasticity
from daskslurm.runtime.scheduler import Scheduler
from daskslurm.runtime.scheduler_checks import Checks
from daskslurm.runtime.spec import SCHEDULER, Spec
from daskslurm.runtime.strict import StrictPreloads

_WORKERS_FIRST, _CLOSE_DEADLINE = 0.5, 2.0
_ROUTES = "distributed.scheduler.http.routes"


class Service:
    """Does what the head asks of the scheduler."""

    def __init__(self, scheduler: Scheduler, spec: Spec, agent: Link) -> None:
        self._scheduler = scheduler
        self._spec = spec
        self._agent = agent
        self._checks = Checks(scheduler, spec.patience)
        self._elasticity = Elasticity(scheduler, agent.send)
        self._idle_timeout: float | None = None
        self._kept_open_at = 0.0
        self._tasks: set[asyncio.Task[None]] = set()
        self._dasks_idle_timeout, scheduler.idle_timeout = scheduler.idle_timeout, None  # not while it starts
        self._most_on_disk = 0
        self._gpu_total, self._gpu_samples = 0.0, 0
        self._reported: roles.SchedulerUsage | None = None
        scheduler.on_client = self.report_usage

    def spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._agent.send(roles.RoleFailed(f"the scheduler failed: {error!r}", "", Status.DIED))

    async def handle(self, message: Message) -> None:
        scheduler = self._scheduler
        match message:
            case roles.Verify(probes, job, outward):
                findings = await self._checks.verify(probes)
                sound = not any(one.silent or one.unreachable or one.gpu_error for one in findings)
                self._agent.send(
                    roles.Verified(findings, job, await self._checks.verify_outward(outward if sound else ()))
                )
            case roles.Measure(links):
                self._agent.send(roles.Measured(await self._checks.measure(links)))
            case roles.Serve(may_idle_out, idle_timeout, grace):
                if may_idle_out:
                    self._idle_timeout = idle_timeout or self._dasks_idle_timeout
                    scheduler.idle_since, scheduler.idle_timeout = None, self._idle_timeout
                await self._watch(grace)
            case roles.KeepOpen(value):
                if not value and scheduler.idle_since:
                    scheduler.idle_since += time.time() - max(self._kept_open_at, scheduler.idle_since)
                self._kept_open_at, scheduler.idle_timeout = time.time(), None if value else self._idle_timeout
            case roles.DropWorkers(names):
                for address in [scheduler.aliases[name] for name in names if name in scheduler.aliases]:
                    await scheduler.remove_worker(address, stimulus_id=f"node-lost-{time.time()}", expected=True)
            case roles.ReportLoad(question):
                workers = scheduler.workers.values()
                used = sum(worker.metrics.get("memory", 0) for worker in workers)
                load = Load(len(workers), used, sum(worker.memory_limit or 0 for worker in workers))
                self.report_usage()
                self._agent.send(roles.LoadReported(question, load))
            case _:
                await self._elasticity.handle(message)

    async def _watch(self, grace: float) -> None:
        scheduler, was_starving, was_idling = self._scheduler, False, False
        while True:
            self.report_usage()
            await asyncio.sleep(1)
            left = self._idle_seconds_left(grace)
            if (left is not None) != was_idling:
                was_idling = left is not None
                self._agent.send(roles.Idling(left))
            starving = bool(scheduler.unrunnable or scheduler.queued) and not scheduler.workers
            if starving != was_starving:
                self._agent.send(roles.Starving(was_starving := starving))

    def _idle_seconds_left(self, grace: float) -> float | None:
        """None unless the time-out is near."""
        timeout = self._scheduler.idle_timeout
        if not timeout or not (since := self._scheduler.check_idle()):
            return None
        left = since + timeout - time.time()
        return max(left, 0) if left <= min(grace, timeout / 2) else None

    async def beat(self) -> None:
        """Dask's own watch on workers runs in this loop, and nothing else would notice it stand still."""
        if self._scheduler.worker_ttl:
            self._agent.send(roles.WatchMe(max(self._scheduler.worker_ttl, self._spec.patience)))
            while True:
                await asyncio.sleep(self._spec.patience / BEATS)
                self._agent.send(Beat())

    async def report_close(self) -> None:
        await self._scheduler.finished()
        idle = self._scheduler.close_reason == "idle-timeout-exceeded"
        self._agent.send(roles.SchedulerClosed(self._scheduler.idle_timeout if idle else None))

    def _sample(self) -> None:
        metrics = [worker.metrics for worker in self._scheduler.workers.values()]
        on_disk = sum(one.get("spilled_bytes", {}).get("disk", 0) for one in metrics)
        self._most_on_disk = max(self._most_on_disk, on_disk)
        for use in (one.get("gpu_utilization") for one in metrics):
            if use is not None:
                self._gpu_total += use / 100
                self._gpu_samples += 1

    def report_usage(self) -> None:
        self._sample()
        written = sum(
            amount
            for key, amount in self._scheduler.cumulative_worker_metrics.items()
            if isinstance(key, tuple) and key[-2:] == ("disk-write", "bytes") and "p2p" not in key
        )
        gpu_use = self._gpu_total / self._gpu_samples if self._gpu_samples else None
        usage = roles.SchedulerUsage(
            spilled=max(written, self._most_on_disk),
            gpu_use=gpu_use,
            peak_memory=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            tasks=self._scheduler.tasks_run,
            clients=self._scheduler.clients_seen,
        )
        if usage != self._reported:
            self._reported = usage
            self._agent.send(usage)


async def serve(spec: Spec, agent: Link, security: Security) -> None:
    keywords.check("--scheduler-option", spec.children[SCHEDULER].options, Scheduler)
    hosts = list(dict.fromkeys([spec.shared.published_address, spec.node.address, *spec.node.other_addresses]))
    options: dict[str, Any] = {"port": 0, "dashboard_address": f"{hosts[0]}:0"} | spec.children[SCHEDULER].options
    options |= {"host": hosts, "protocol": [spec.shared.protocol] * len(hosts), "security": security}
    if not isinstance(options["port"], list):
        options["port"] = [options["port"]] * len(hosts)
    pages = options.pop("dashboard", True)
    if spec.token:  # workers then have no pages to pass on, and that route would import all of Jupyter's server
        routes = dask.config.get(_ROUTES)
        dask.config.set({_ROUTES: [route for route in routes if route != "distributed.http.proxy"]})
    scheduler = Scheduler(agent.send, spec.import_paths, spec.patience, dashboard=False, **options)
    if spec.shared.fork:
        scheduler.forked_modules = [name for name in spec.shared.preload if not name.endswith(".py")]
    if spec.shared.tuning:
        scheduler.add_plugin(batching.SendAtOnce())
    scheduler.preloads = StrictPreloads(scheduler.preloads)
    prefix = options.get("http_prefix", "/")
    dashboard.install(scheduler, spec.token, prefix, pages)
    service = Service(scheduler, spec, agent)
    await scheduler
    addresses = {host: one.contact_address for host, one in zip(hosts, scheduler.listeners, strict=True)}
    listening = roles.Listening(
        id=scheduler.id,
        address=scheduler.listeners[0].contact_address,
        fast_address=addresses[spec.node.address],
        addresses=addresses,
        dashboard_port=scheduler.service_ports["dashboard"],
        dashboard_path=f"/{prefix.strip('/')}/status".replace("//", "/"),
        dashboard_tls=bool(scheduler.http_server.ssl_options),
    )
    agent.send(listening)
    if spec.shared.worker_protocol.startswith("ucx"):
        from daskslurm.runtime import comm_ucx, ucx_requests

        comm_ucx.serve_open_scheme()
        ucx_requests.start_ucx()  # it stalls the scheduler, so do it while the workers start
        for warning in ucx_requests.warnings():
            agent.send(roles.Warn(warning))

    service.spawn(service.beat())
    service.spawn(service.report_close())
    async for message in agent:
        if isinstance(message, roles.StopRole):
            break
        service.spawn(service.handle(message))
    service.report_usage()
    give_up = time.monotonic() + _WORKERS_FIRST
    while scheduler.workers and time.monotonic() < give_up:  # or each would log a broken connection
        await asyncio.sleep(0.01)
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.shield(scheduler.close(reason="the cluster is stopping")), _CLOSE_DEADLINE)
