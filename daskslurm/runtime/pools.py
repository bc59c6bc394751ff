"""Makes room for the RMM pool of a worker that is restarted.

A process that has read a peer's memory by CUDA IPC keeps the peer's whole pool mapped until it ends itself, and so
keeps that memory in use after the peer has died.
"""

import asyncio
import time
from typing import TYPE_CHECKING

import pynvml
from dask_cuda.plugins import RMMSetup

from daskslurm import text
from daskslurm.plan.model import GpuShape
from daskslurm.protocol.roles import Death, Fate, Warn

if TYPE_CHECKING:
    from daskslurm.runtime.nanny import Nanny

_CONTEXT = 512 * 2**20  # about what a process takes on the GPU before its pool
_RELEASE_DEADLINE = 5.0  # the driver frees a dead process's memory a little later


class Pools:
    """Those of one node's workers."""

    def __init__(self, gpus: "dict[Nanny, GpuShape]", shared_by_ipc: bool) -> None:
        self._gpus = gpus
        self._shared_by_ipc = shared_by_ipc
        self._turn = asyncio.Lock()

    async def make_room(self, nanny: "Nanny") -> None:
        gpu = self._gpus[nanny]
        async with self._turn:
            if nanny.is_alive():  # Dask may ask twice for one restart
                return
            free = await _free_memory(gpu)
            holders = [other for other in self._gpus if other.is_alive() and other.started_at < nanny.ended_at]
            if free < gpu.pool and holders and self._shared_by_ipc:
                why = Death(Fate.HOLDS_GPU, neighbour=str(nanny.name))
                await asyncio.gather(*(other.replace(why) for other in holders))
                free = await _free_memory(gpu)
            size = pool_that_fits(gpu.pool, free)
            if size < gpu.pool:
                cause = f"worker {nanny.name} restarts with an RMM pool of {text.size(size)}, not {text.size(gpu.pool)}"
                nanny.agent.send(Warn(f"{cause}: another process holds the rest of its GPU"))
            for plugin in nanny.worker_kwargs["plugins"]:
                if isinstance(plugin, RMMSetup):
                    plugin.initial_pool_size = size


def pool_that_fits(wanted: int, free: int) -> int:
    """Where it is far short, half of what is free is left to whoever holds the rest. A pool can grow later."""
    room = free - _CONTEXT if free >= wanted else min(free - _CONTEXT, free // 2)
    return min(wanted, max(room, 2**20))


async def _free_memory(gpu: GpuShape) -> int:
    """As soon as it is enough, or else at the deadline."""
    enough, give_up = gpu.pool + _CONTEXT, time.monotonic() + _RELEASE_DEADLINE
    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        while (free := int(pynvml.nvmlDeviceGetMemoryInfo(handle).free)) < enough and time.monotonic() < give_up:
            await asyncio.sleep(0.1)
    except pynvml.NVMLError:  # the worker finds out for itself
        return enough
    return free
