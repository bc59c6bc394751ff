"""One process runs all of a node's nannies."""

import asyncio
import os
import signal
import socket
from typing import Any

import distributed.nanny
import distributed.process
import psutil
from distributed.security import Security

from daskslurm import compat
from daskslurm.compat import Feature
from daskslurm.node.memory import JobMemory
from daskslurm.plan.model import WorkerShape
from daskslurm.process import keywords
from daskslurm.process.optional import optionally
from daskslurm.protocol import roles
from daskslurm.protocol.link import Link
from daskslurm.protocol.spec import WORKERS, Spec
from daskslurm.worker import forks, timers
from daskslurm.worker.low_memory import LowMemoryMonitor
from daskslurm.worker.memory_reuse import ReuseOptions
from daskslurm.worker.nanny import Nanny
from daskslurm.worker.usage import UsageReporter
from daskslurm.worker.worker import Worker

_CLOSE_TIMEOUT = 5.0  # `dask worker` allows the same.


def _make_nanny(shape: WorkerShape, scheduler: str, spec: Spec, security: Security) -> Nanny:
    options = dict(spec.children[WORKERS].options)
    if isinstance(options.get("preload"), str):
        options["preload"] = [options["preload"]]
    options = {"nthreads": shape.threads, "memory_limit": shape.memory, "dashboard": False} | options
    options |= {"name": shape.name, "host": spec.node.address, "protocol": spec.shared.protocol}
    options |= {"local_directory": spec.spill, "security": security, "worker_class": Worker}
    if shape.gpu and shape.is_cuda:
        from daskslurm.worker import cuda

        nanny = cuda.make_nanny(Nanny, scheduler, shape.gpu, options)
    else:
        keywords.check("--worker-option", options, Nanny, Worker)
        nanny = Nanny(scheduler, **options)
    if spec.shared.tuning:
        timers.drop_monitors(nanny)
    if shape.gpu:
        nanny.env.update(shape.gpu.env)
        nanny.worker_kwargs["cpus"] = shape.gpu.cpus
    # The nanny itself stays on TCP: it needs no speed, and under UCX it would take a CUDA context.
    nanny.worker_kwargs["protocol"] = spec.shared.worker_protocol
    nanny.worker_kwargs["serve_http"] = not spec.token
    nanny.worker_kwargs["imports"] = spec.shared.preload
    nanny.worker_kwargs["tuning"] = spec.shared.tuning
    membership: dict[str, Any] = {"node": spec.node.name, "has_gpu": bool(shape.gpu), "cuda": shape.is_cuda}
    membership["node_gpus"] = spec.node.granted_gpus
    if job := spec.shared.job:
        membership |= {"node": f"{spec.node.name}@{job}", "slurm_job": job, "group": spec.shared.group}
    nanny.worker_kwargs["membership"] = membership
    return nanny


async def serve(spec: Spec, agent: Link, security: Security, server: socket.socket) -> None:
    Nanny.agent = agent
    if spec.shared.fork:
        context = forks.Context(server)
        for module in (distributed.nanny, distributed.process):
            module.get_mp_context = lambda: context  # type: ignore[attr-defined]
    if warning := compat.warning(Feature.WORKER_DEATHS, "workers may die and restart unreported"):
        Nanny.warn(warning)
    if any(shape.is_cuda for shape in spec.node.workers):
        import daskslurm.worker.cuda  # noqa: F401  # The import is slow, so it overlaps the scheduler's start.
    message = await agent.receive()
    if not isinstance(message, roles.StartWorkers):
        return
    Nanny.failure = asyncio.get_running_loop().create_future()
    nannies = [_make_nanny(shape, message.scheduler, spec, security) for shape in spec.node.workers]
    shapes = dict(zip(nannies, spec.node.workers, strict=True))
    if pooled := {nanny: shape.gpu for nanny, shape in shapes.items() if shape.gpu and shape.gpu.pool}:
        from daskslurm.worker.pools import Pools

        pools = Pools(pooled, shared_by_ipc=spec.shared.worker_protocol.startswith("ucx"))
        for nanny in pooled:
            nanny.make_room = pools.make_room
    job_memory = JobMemory(spec.node.memory, top=psutil.Process(os.getppid()).ppid())
    usage = UsageReporter(nannies, job_memory, agent)
    low_memory = LowMemoryMonitor(job_memory)
    monitors = [usage.keep_reporting, usage.keep_telling_scheduler]
    if spec.node.keeps_memory and nannies:
        monitors.append(low_memory.watch)
        reuse = ReuseOptions(spec.node.memory // len(nannies), spec.node.has_one_arena, low_memory.flag)
        for nanny in nannies:
            nanny.worker_kwargs["reuse"] = reuse

    def worker_ended(death: roles.Death | None) -> None:
        if not spec.shared.fork:
            server.send(forks.SPAWNED_WORKER_ENDED)
        # Reused memory counts in full even where a task leaves it unwritten. So once memory has run out, the node's
        # workers reuse none, and Dask tries the tasks again as it would without tuning.
        if death and (death.cause is roles.DeathCause.OVER_LIMIT or death.exit_code == -signal.SIGKILL):
            low_memory.make_permanent()

    for nanny in nannies:
        nanny.on_exit = worker_ended

    async def work() -> None:
        await asyncio.gather(*(nanny.start() for nanny in nannies))
        agent.send(roles.WorkersStarted(spec.spill))
        monitoring = [optionally("watching the workers", Nanny.warn, monitor()) for monitor in monitors]
        await asyncio.gather(*monitoring, *map(report_close, nannies))

    async def report_close(nanny: Nanny) -> None:
        await nanny.finished()
        agent.send(roles.WorkerClosed(str(nanny.name)))

    stopped = asyncio.create_task(agent.receive())
    waits: list[asyncio.Future[Any]] = [Nanny.failure, asyncio.create_task(work()), stopped]
    await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    next(wait for wait in waits if wait.done()).result()
    if not stopped.done():  # Every nanny has closed, and the monitors have failed.
        await stopped
    usage.report()
    closing = [asyncio.create_task(nanny.close(_CLOSE_TIMEOUT, "the cluster is stopping")) for nanny in nannies]
    await asyncio.wait(closing, timeout=_CLOSE_TIMEOUT + 0.5)
