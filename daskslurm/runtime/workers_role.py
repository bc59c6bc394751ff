"""The process that holds all of a node's nannies."""

import asyncio
import socket
from contextlib import suppress
from typing import Any

import distributed.nanny
import distributed.process
import psutil
from distributed.security import Security

from daskslurm.plan.model import WorkerShape
from daskslurm.protocol import roles
from daskslurm.protocol.link import Link
from daskslurm.runtime import forks, keywords, private_names
from daskslurm.runtime.keeper import Keeping
from daskslurm.runtime.nanny import Nanny
from daskslurm.runtime.private_names import Use
from daskslurm.runtime.shortage import Shortage
from daskslurm.runtime.spec import WORKERS, Spec
from daskslurm.runtime.worker import Worker

_SAMPLE_EVERY = 5.0
_CLOSE_DEADLINE = 2.0


class Usage:
    """CPU time and peak memory, kept by process so that a worker's share outlives it."""

    def __init__(self, nannies: list[Nanny]) -> None:
        self._nannies = nannies
        self._cpu: dict[int, float] = {}
        self._peak = (0.0, 0, 0)  # share of the limit, bytes, limit

    def sample(self) -> None:
        for nanny in self._nannies:
            if pid := nanny.pid:
                with suppress(psutil.Error, OSError, StopIteration), open(f"/proc/{pid}/status") as status:
                    peak = next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
                    limit = nanny.memory_manager.memory_limit or 0
                    self._peak = max(self._peak, (peak / (limit or peak), peak, limit))
                    self._cpu[pid] = sum(psutil.Process(pid).cpu_times()[:4])

    async def keep_reporting(self, agent: Link) -> None:
        self.sample()
        self._cpu[0] = -sum(self._cpu.values())  # starting up is no part of the work
        while True:
            agent.send(self.figures())
            await asyncio.sleep(_SAMPLE_EVERY)

    def figures(self) -> roles.WorkerUsage:
        self.sample()
        return roles.WorkerUsage(sum(self._cpu.values()), *self._peak[1:])


def _make(shape: WorkerShape, scheduler: str, spec: Spec, security: Security) -> Nanny:
    options = dict(spec.children[WORKERS].options)
    if isinstance(options.get("preload"), str):
        options["preload"] = [options["preload"]]
    options = {"nthreads": shape.threads, "memory_limit": shape.memory, "dashboard": False} | options
    options |= {"name": shape.name, "host": spec.node.address, "protocol": spec.shared.protocol}
    options |= {"local_directory": spec.spill, "security": security, "worker_class": Worker}
    if shape.gpu and shape.is_cuda:
        from daskslurm.runtime import cuda

        nanny = cuda.make_nanny(Nanny, scheduler, shape.gpu, options)
    else:
        keywords.check("--worker-option", options, Nanny, Worker)
        nanny = Nanny(scheduler, **options)
    if shape.gpu:
        nanny.env.update(shape.gpu.env)
        nanny.worker_kwargs["cpus"] = shape.gpu.cpus
    # The nanny itself stays on TCP: it needs no speed, and under UCX it would take a CUDA context.
    nanny.worker_kwargs["protocol"] = spec.shared.worker_protocol
    nanny.worker_kwargs["serve_http"] = not spec.token
    nanny.worker_kwargs["imports"] = spec.shared.preload
    nanny.worker_kwargs["tuning"] = spec.shared.tuning
    if job := spec.shared.job:
        nanny.worker_kwargs["membership"] = {"slurm_job": job, "group": spec.shared.group, "cuda": shape.is_cuda}
    return nanny


async def serve(spec: Spec, agent: Link, security: Security, server: socket.socket) -> None:
    if spec.shared.fork:
        context = forks.Context(server)
        for module in (distributed.nanny, distributed.process):
            module.get_mp_context = lambda: context  # type: ignore[attr-defined]
    if warning := private_names.warning(Use.WORKER_DEATHS, "workers may die and restart without a word"):
        agent.send(roles.Warn(warning))
    if any(shape.is_cuda for shape in spec.node.workers):
        import daskslurm.runtime.cuda  # noqa: F401  # slow, so done while the scheduler starts
    message = await agent.receive()
    if not isinstance(message, roles.StartWorkers):
        return
    Nanny.agent = agent
    Nanny.broken = asyncio.get_running_loop().create_future()
    nannies = [_make(shape, message.scheduler, spec, security) for shape in spec.node.workers]
    shapes = dict(zip(nannies, spec.node.workers, strict=True))
    if pooled := {nanny: shape.gpu for nanny, shape in shapes.items() if shape.gpu and shape.gpu.pool}:
        from daskslurm.runtime.pools import Pools

        pools = Pools(pooled, shared_by_ipc=spec.shared.worker_protocol.startswith("ucx"))
        for nanny in pooled:
            nanny.make_room = pools.make_room
    usage = Usage(nannies)
    watches = [lambda: usage.keep_reporting(agent)]
    if spec.node.keeps_memory and nannies:
        shortage = Shortage(spec.node.memory)
        watches.append(shortage.watch)
        for nanny in nannies:
            nanny.worker_kwargs["keeping"] = Keeping(spec.node.memory // len(nannies), spec.node.arenas, shortage.flag)

    async def work() -> None:
        await asyncio.gather(*(nanny.start() for nanny in nannies))
        agent.send(roles.WorkersStarted(spec.spill))
        await asyncio.gather(*(watch() for watch in watches), report_close())

    async def report_close() -> None:
        await asyncio.gather(*(nanny.finished() for nanny in nannies))
        agent.send(roles.NanniesClosed())

    stopped = asyncio.create_task(agent.receive())
    waits: list[asyncio.Future[Any]] = [Nanny.broken, asyncio.create_task(work()), stopped]
    await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    next(wait for wait in waits if wait.done()).result()
    agent.send(usage.figures())
    closing = [asyncio.create_task(nanny.close(_CLOSE_DEADLINE, "the cluster is stopping")) for nanny in nannies]
    await asyncio.wait(closing, timeout=_CLOSE_DEADLINE + 0.5)
