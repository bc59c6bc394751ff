"""The process that holds all of a node's nannies."""

import asyncio
import socket
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import distributed.nanny
import distributed.process
import psutil
from distributed.core import Status as DaskStatus
from distributed.security import Security

from daskslurm import text
from daskslurm.errors import DaskSlurmError, Status
from daskslurm.link import Link
from daskslurm.plan.model import WorkerShape
from daskslurm.runtime import forks
from daskslurm.runtime.spec import WORKERS, Spec
from daskslurm.runtime.strict import StrictPreloads
from daskslurm.runtime.worker import Worker

# One bad task kills up to four workers before Dask gives up on it; that must not end the cluster.
MOST_DEATHS, DEATH_WINDOW = 5, 300.0
_SAMPLE_EVERY = 5.0
_CLOSE_DEADLINE = 2.0


class WorkerDied(DaskSlurmError):
    def __init__(self, cause: str, fix: str, code: int) -> None:
        super().__init__(cause, fix, Status.DIED)
        self.code = code


class Nanny(distributed.Nanny):
    """Tells the agent of each death, and gives up on a worker that keeps dying."""

    agent: Link
    broken: asyncio.Future[None]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.preloads = StrictPreloads(self.preloads)
        self.pre_spawn_env = {}  # the fork server's environment has it all
        self._deaths: deque[float] = deque(maxlen=MOST_DEATHS + 1)
        self._dismissed = self._cut_off = False
        self._last_pid: int | None = None
        self.started_at = self.ended_at = 0.0
        self.make_room: Callable[[Nanny], Awaitable[None]] | None = None  # on its GPU, before a restart
        self.handlers["daskslurm_retiring"] = self._retiring

    def _retiring(self) -> None:
        self._dismissed = True

    async def kill(self, timeout: float = 5, reason: str = "nanny-kill") -> None:
        self._dismissed = self.is_alive()
        await super().kill(timeout, reason)

    async def replace(self, why: str) -> None:
        """Stop a healthy worker. Dask starts another in its place."""
        self.agent.send("restarted", worker=self.name, how=why, code=0)
        await self.scheduler.daskslurm_expect_exit(worker=self.worker_address)
        with suppress(TimeoutError):  # it has been sent SIGKILL by then
            await self.kill(reason="daskslurm-replace")

    def close_gracefully(self, reason: str = "nanny-close-gracefully") -> None:
        # Dask would leave the node without this worker for good, and tell nobody.
        self._cut_off = "connection-broken" in reason
        if not self._cut_off:
            super().close_gracefully(reason)

    async def instantiate(self) -> DaskStatus:
        try:
            if self.make_room and self.ended_at:
                await self.make_room(self)
                if self.status != DaskStatus.running:  # the cluster has stopped meanwhile
                    return self.status
            if not self.is_alive():
                self.started_at = time.monotonic()
            status = await super().instantiate()
        except Exception as error:
            self._give_up(error)
            raise
        self._last_pid = self.pid
        return status

    def _give_up(self, error: Exception) -> None:
        if not self.broken.done():
            self.broken.set_exception(error)

    def _on_worker_exit_sync(self, exitcode: int) -> None:
        self.ended_at = time.monotonic()
        dismissed, self._dismissed = self._dismissed, False
        at_work = self.status in (DaskStatus.running, DaskStatus.starting, DaskStatus.init)
        if at_work and not dismissed:
            self._count_death(exitcode)
        self._cut_off = False
        super()._on_worker_exit_sync(exitcode)

    def _count_death(self, exitcode: int) -> None:
        how, fix = text.ending(exitcode), "see the log for what kills it"
        if self._cut_off:
            how, fix = "lost its connection to the scheduler", "check the network between them"
        if self._last_pid and getattr(self.memory_manager, "_last_terminated_pid", None) == self._last_pid:
            how = f"ran out of memory (its limit is {text.size(self.memory_manager.memory_limit or 0)})"
            fix = "use smaller chunks or fewer --workers-per-node, or ask Slurm for more with --mem"
        self._deaths.append(time.monotonic())
        if self.status != DaskStatus.running:
            self._give_up(WorkerDied(f"a worker {how} while it started", fix, exitcode))
        elif len(self._deaths) > MOST_DEATHS and self._deaths[-1] - self._deaths[0] < DEATH_WINDOW:
            cause = f"a worker died {len(self._deaths)} times within {DEATH_WINDOW / 60:g} minutes; last it {how}"
            self._give_up(WorkerDied(cause, fix, exitcode))
        else:
            self.agent.send("restarted", worker=self.name, how=how, code=exitcode)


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

    async def keep_sampling(self) -> None:
        self.sample()
        self._cpu[0] = -sum(self._cpu.values())  # starting up is no part of the work
        while True:
            self.sample()
            await asyncio.sleep(_SAMPLE_EVERY)

    def figures(self) -> dict[str, float]:
        self.sample()
        return {
            "cpu_seconds": sum(self._cpu.values()),
            "peak_memory": self._peak[1],
            "memory_limit": self._peak[2],
        }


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
        nanny = Nanny(scheduler, **options)
    if shape.gpu:
        nanny.env.update(shape.gpu.env)
        nanny.worker_kwargs["cpus"] = shape.gpu.cpus
    # The nanny itself stays on TCP: it needs no speed, and under UCX it would take a CUDA context.
    nanny.worker_kwargs["protocol"] = spec.shared.worker_protocol
    nanny.worker_kwargs["serve_http"] = not spec.token
    nanny.worker_kwargs["imports"] = () if spec.shared.fork else spec.shared.preload
    return nanny


async def serve(spec: Spec, agent: Link, security: Security, server: socket.socket) -> None:
    if spec.shared.fork:
        context = forks.Context(server)
        for module in (distributed.nanny, distributed.process):
            module.get_mp_context = lambda: context  # type: ignore[attr-defined]
    distributed.nanny.WorkerProcess._init_msg_interval = 0.01
    if any(shape.is_cuda for shape in spec.node.workers):
        import daskslurm.runtime.cuda  # noqa: F401  # slow, so done while the scheduler starts
    message = await agent.receive()
    if not message or message["kind"] != "join":
        return
    Nanny.agent = agent
    Nanny.broken = asyncio.get_running_loop().create_future()
    nannies = [_make(shape, message["address"], spec, security) for shape in spec.node.workers]
    shapes = dict(zip(nannies, spec.node.workers, strict=True))
    if pooled := {nanny: shape.gpu for nanny, shape in shapes.items() if shape.gpu and shape.gpu.pool}:
        from daskslurm.runtime.pools import Pools

        pools = Pools(pooled, shared_by_ipc=spec.shared.worker_protocol.startswith("ucx"))
        for nanny in pooled:
            nanny.make_room = pools.make_room
    usage = Usage(nannies)

    async def work() -> None:
        await asyncio.gather(*(nanny.start() for nanny in nannies))
        agent.send("started")
        await usage.keep_sampling()

    stopped = asyncio.create_task(agent.receive())
    waits: list[asyncio.Future[Any]] = [Nanny.broken, asyncio.create_task(work()), stopped]
    await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    next(wait for wait in waits if wait.done()).result()
    agent.send("usage", **usage.figures())
    closing = [asyncio.create_task(nanny.close(_CLOSE_DEADLINE, "the cluster is stopping")) for nanny in nannies]
    await asyncio.wait(closing, timeout=_CLOSE_DEADLINE + 0.5)
