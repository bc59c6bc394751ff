"""The scheduler's process starts the scheduler, and serves the head's requests."""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import dask
from distributed.security import Security

from daskslurm import compat, polling
from daskslurm.compat import Feature
from daskslurm.errors import Status
from daskslurm.process import keywords
from daskslurm.process.optional import optional, optionally
from daskslurm.process.strict_preloads import StrictPreloads
from daskslurm.protocol import roles
from daskslurm.protocol.hellos import Load
from daskslurm.protocol.link import Link
from daskslurm.protocol.message import Heartbeat, Message
from daskslurm.protocol.session import HEARTBEATS_PER_TIMEOUT
from daskslurm.protocol.spec import SCHEDULER, Spec
from daskslurm.scheduler import dashboard, tuning
from daskslurm.scheduler.checks import Checks
from daskslurm.scheduler.scaling import ScalingHandler
from daskslurm.scheduler.scheduler import Scheduler

_WORKERS_CLOSE_TIMEOUT = 0.5
_CLOSE_TIMEOUT = 2.0
_WORKERS_A_SECOND, _LONGEST_PAUSE = 1000, 4.0  # A large scheduler is sampled less often.
_ROUTES = "distributed.scheduler.http.routes"


class RequestHandler:
    """Handles the head's requests to the scheduler."""

    def __init__(self, scheduler: Scheduler, spec: Spec, agent: Link) -> None:
        self._scheduler = scheduler
        self._spec = spec
        self._agent = agent
        self._checks = Checks(scheduler, spec.node_timeout)
        self._scaling = ScalingHandler(scheduler, agent.send)
        self._idle_timeout: float | None = None
        self._kept_open_at = 0.0
        self._tasks: set[asyncio.Task[None]] = set()
        self._dasks_idle_timeout = scheduler.idle_timeout
        scheduler.idle_timeout = None  # A cluster that is starting is not idle.

    def spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._agent.send(roles.RoleFailed(f"the scheduler failed: {error!r}", "", Status.DIED))

    async def handle(self, message: Message) -> None:
        """Handle a request. Only an error in the checks before the cluster is ready fails the cluster."""
        if isinstance(message, roles.Measure) or (isinstance(message, roles.Verify) and not message.job):
            await self._handle(message)
        else:
            await optionally(f"the scheduler's {type(message).__name__}", self._scheduler.warn, self._handle(message))

    async def _handle(self, message: Message) -> None:
        scheduler = self._scheduler
        match message:
            case roles.Verify(probes, job, outward):
                findings = await self._checks.verify(probes)
                sound = not any(one.silent or one.unreachable or one.gpu_error for one in findings)
                outward_findings = await self._checks.verify_outward(outward) if sound else ()
                self._agent.send(roles.Verified(findings, job, outward_findings))
            case roles.Measure(links):
                self._agent.send(roles.Measured(await self._checks.measure(links)))
            case roles.Serve(may_idle_out, idle_timeout, grace):
                scheduler.journal.cluster_ready()
                if may_idle_out:
                    self._idle_timeout = idle_timeout or self._dasks_idle_timeout
                    scheduler.idle_since = None
                    scheduler.idle_timeout = self._idle_timeout
                await self._watch(grace)
            case roles.KeepOpen(value):
                if not value and scheduler.idle_since:
                    scheduler.idle_since += time.time() - max(self._kept_open_at, scheduler.idle_since)
                self._kept_open_at = time.time()
                scheduler.idle_timeout = None if value else self._idle_timeout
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
                await self._scaling.handle(message)

    async def _watch(self, grace: float) -> None:
        scheduler = self._scheduler
        was_starving = False
        was_idling = False
        while True:
            self.report_usage()
            await asyncio.sleep(min(max(1, len(scheduler.workers) / _WORKERS_A_SECOND), _LONGEST_PAUSE))
            left = self._idle_seconds_left(grace)
            if (left is not None) != was_idling:
                was_idling = left is not None
                self._agent.send(roles.Idling(left))
            starving = bool(scheduler.unrunnable or scheduler.queued) and not scheduler.workers
            if starving != was_starving:
                was_starving = starving
                self._agent.send(roles.NoWorkers(starving))

    def _idle_seconds_left(self, grace: float) -> float | None:
        """Return the seconds until the idle time-out, or None unless it is near."""
        timeout = self._scheduler.idle_timeout
        if not timeout or not (since := self._scheduler.check_idle()):
            return None
        left = since + timeout - time.time()
        return max(left, 0) if left <= min(grace, timeout / 2) else None

    async def send_heartbeats(self) -> None:
        """Send heartbeats to the agent. Dask checks on workers in this loop, so nothing else would notice it hang."""
        if self._scheduler.worker_ttl:
            self._agent.send(roles.ExpectHeartbeats(max(self._scheduler.worker_ttl, self._spec.node_timeout)))
            while True:
                await asyncio.sleep(self._spec.node_timeout / HEARTBEATS_PER_TIMEOUT)
                self._agent.send(Heartbeat())

    async def report_close(self) -> None:
        await self._scheduler.finished()
        idle = self._scheduler.close_reason == "idle-timeout-exceeded"
        self._agent.send(roles.SchedulerClosed(self._scheduler.idle_timeout if idle else None))

    def report_usage(self) -> None:
        with optional("gathering the scheduler's figures", self._scheduler.warn):
            self._agent.send(roles.Sampled(self._scheduler.journal.sample()))


async def serve(spec: Spec, agent: Link, security: Security) -> None:
    keywords.check("--scheduler-option", spec.children[SCHEDULER].options, Scheduler)
    hosts = list(dict.fromkeys([spec.shared.published_address, spec.node.address, *spec.node.other_addresses]))
    options: dict[str, Any] = {"port": 0, "dashboard_address": f"{hosts[0]}:0"} | spec.children[SCHEDULER].options
    options |= {"host": hosts, "protocol": [spec.shared.protocol] * len(hosts), "security": security}
    if not isinstance(options["port"], list):
        options["port"] = [options["port"]] * len(hosts)
    pages = options.pop("dashboard", True)
    if spec.token:  # Workers then have no pages to proxy, and that route would import all of Jupyter's server.
        routes = dask.config.get(_ROUTES)
        dask.config.set({_ROUTES: [route for route in routes if route != "distributed.http.proxy"]})
    scheduler = Scheduler(agent.send, spec.import_paths, spec.node_timeout, dashboard=False, **options)
    if spec.shared.tuning:
        tuning.apply(scheduler)
    if warning := compat.warning(Feature.BULK_TRANSFERS, "large results move more slowly beside running tasks"):
        scheduler.warn(warning)
    scheduler.preloads = StrictPreloads(scheduler.preloads)
    prefix = options.get("http_prefix", "/")
    dashboard.install(scheduler, spec.token, prefix, pages)
    handler = RequestHandler(scheduler, spec, agent)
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
        from daskslurm.comm import ucx, ucx_requests

        ucx.serve_open_scheme()
        ucx_requests.start_ucx()  # This blocks the scheduler, so it is done while the workers start.
        ucx_requests.limit_pool()
        for warning in ucx_requests.warnings():
            scheduler.warn(warning)

    handler.spawn(handler.send_heartbeats())
    handler.spawn(handler.report_close())
    async for message in agent:
        if isinstance(message, roles.StopRole):
            break
        handler.spawn(handler.handle(message))
    handler.report_usage()
    async for _ in polling.poll_async(_WORKERS_CLOSE_TIMEOUT, first=0.01, longest=0.01):
        if not scheduler.workers:  # Workers close first, or each would log a broken connection.
            break
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.shield(scheduler.close(reason="the cluster is stopping")), _CLOSE_TIMEOUT)
