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

if TYPE_CHECKING:
    from daskslurm.runtime.nannies import Nanny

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
            fits = await _has_room(gpu)
            holders = [other for other in self._gpus if other.is_alive() and other.started_at < nanny.ended_at]
            if not fits and holders and self._shared_by_ipc:
                await asyncio.gather(*(other.replace(f"holds the GPU memory of {nanny.name}") for other in holders))
                fits = await _has_room(gpu)
            size = gpu.pool if fits else min(gpu.pool, max(_free(gpu) // 2, 2**20))
            if not fits:
                cause = f"worker {nanny.name} restarts with an RMM pool of {text.size(size)}, not {text.size(gpu.pool)}"
                nanny.agent.send("warning", line=f"{cause}: another process holds the rest of its GPU")
            for plugin in nanny.worker_kwargs["plugins"]:
                if isinstance(plugin, RMMSetup):
                    plugin.initial_pool_size = size


def _free(gpu: GpuShape) -> int:
    pynvml.nvmlInit()
    return int(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)).free)


async def _has_room(gpu: GpuShape) -> bool:
    give_up = time.monotonic() + _RELEASE_DEADLINE
    try:
        while (free := _free(gpu)) < gpu.pool + _CONTEXT and time.monotonic() < give_up:
            await asyncio.sleep(0.1)
    except pynvml.NVMLError:  # the worker finds out for itself
        return True
    return free >= gpu.pool
