"""A worker that is restarted needs free GPU memory for its RMM pool.

A process that has read a peer's memory by CUDA IPC keeps the peer's whole pool mapped until it ends itself, and so
keeps that memory in use after the peer has died.
"""

import asyncio
from typing import TYPE_CHECKING

import pynvml
from dask_cuda.plugins import RMMSetup

from daskslurm import polling, text
from daskslurm.plan.model import GpuShape
from daskslurm.protocol.roles import Death, DeathCause

if TYPE_CHECKING:
    from daskslurm.worker.nanny import Nanny

_CONTEXT = 512 * 2**20  # A process takes about this much of the GPU before its pool.
_RELEASE_TIMEOUT = 5.0  # The driver frees a dead process's memory a little later.


class Pools:
    """Manages the RMM pools of one node's workers."""

    def __init__(self, gpus: "dict[Nanny, GpuShape]", shared_by_ipc: bool) -> None:
        self._gpus = gpus
        self._shared_by_ipc = shared_by_ipc
        self._lock = asyncio.Lock()

    async def make_room(self, nanny: "Nanny") -> None:
        gpu = self._gpus[nanny]
        async with self._lock:
            if nanny.is_alive():  # Dask may ask twice for one restart.
                return
            free = await _free_memory(gpu)
            holders = [other for other in self._gpus if other.is_alive() and other.started_at < nanny.ended_at]
            if free < gpu.pool and holders and self._shared_by_ipc:
                why = Death(DeathCause.HOLDS_GPU, neighbour=str(nanny.name))
                await asyncio.gather(*(other.replace(why) for other in holders))
                free = await _free_memory(gpu)
            size = pool_that_fits(gpu.pool, free)
            if size < gpu.pool:
                cause = f"worker {nanny.name} restarts with an RMM pool of {text.size(size)}, not {text.size(gpu.pool)}"
                nanny.warn(f"{cause}: another process holds the rest of its GPU")
            for plugin in nanny.worker_kwargs["plugins"]:
                if isinstance(plugin, RMMSetup):
                    plugin.initial_pool_size = size


def pool_that_fits(wanted: int, free: int) -> int:
    """Return the pool size, which is at most half of the free memory if that is too little. A pool can grow later."""
    room = free - _CONTEXT if free >= wanted else min(free - _CONTEXT, free // 2)
    return min(wanted, max(room, 2**20))


async def _free_memory(gpu: GpuShape) -> int:
    """Return the GPU's free memory as soon as it is enough for the pool, or after the time-out."""
    enough = gpu.pool + _CONTEXT
    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        async for _ in polling.poll_async(_RELEASE_TIMEOUT, longest=0.1):
            if (free := int(pynvml.nvmlDeviceGetMemoryInfo(handle).free)) >= enough:
                break
    except pynvml.NVMLError:  # The worker will meet the error itself.
        return enough
    return free
