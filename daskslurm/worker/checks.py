"""A worker answers the checks before the cluster is ready, and `doctor`'s measurements."""

import asyncio
import os
import time
import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from importlib.util import find_spec
from typing import Any

import distributed
from distributed.comm.core import Comm
from distributed.core import send_recv
from distributed.protocol.serialize import to_serialize

from daskslurm import text
from daskslurm.worker import probes

MIB = 2**20
_HOST_BLOCK = 4 * MIB
# UCX copies up to 8 KiB into its own messages. Only more takes the path that real data does.
_PROOF_BLOCK = MIB // 4
# A fast link moves a small block in less time than Dask takes for the message, so blocks grow while they are quick.
_LARGEST_BLOCK = 256 * MIB
_QUICK = 0.02


def _device_block(data: bytes) -> Any:
    from daskslurm.worker.device_block import DeviceBlock

    return DeviceBlock.of(data)


class Checks:
    def __init__(self, worker: distributed.Worker) -> None:
        self._worker = worker

    def handlers(self) -> dict[str, Callable[..., Any]]:
        return {
            "daskslurm_probe": self._probe,
            "daskslurm_probe_device": self._probe_device,
            "daskslurm_bandwidth": self._bandwidth,
            "daskslurm_sink": self._sink,
            "daskslurm_checksum": self._checksum,
        }

    @asynccontextmanager
    async def _connection(self, peer: str, timeout: float) -> AsyncIterator[Comm]:
        async with asyncio.timeout(timeout):
            comm = await self._worker.rpc.connect(peer)
            try:
                yield comm
            finally:
                self._worker.rpc.reuse(peer, comm)

    async def _probe(self, peer: str | None, gpu: bool, cuda: bool, timeout: float) -> dict[str, Any]:
        found = {}
        if gpu:
            found = probes.find_gpu() if cuda else await asyncio.to_thread(probes.find_gpu_in_child, timeout)
        # Given device memory, a UCX without CUDA would crash.
        if cuda and self._worker.address.startswith("ucx") and not probes.ucx_has_cuda():
            found["device_error"] = "it has no CUDA transport here"
        if not peer:
            return found
        try:
            async with self._connection(peer, timeout) as comm:
                await send_recv(comm, op="identity")
                return found | probes.find_lanes(comm)
        except OSError as error:
            return found | {"unreachable": text.failed_call(error)}

    async def _probe_device(self, peers: list[str], timeout: float) -> dict[str, Any]:
        if not find_spec("rmm"):  # This is possible only over TCP.
            return {}
        data = os.urandom(_PROOF_BLOCK)
        try:
            block = to_serialize(_device_block(data))
            for peer in peers:
                async with self._connection(peer, timeout) as comm:
                    if await send_recv(comm, op="daskslurm_checksum", data=block) != zlib.crc32(data):
                        return {"device_error": "a buffer arrived damaged"}
        except Exception as error:  # RMM, CUDA and UCX each have their own exceptions.
            return {"device_error": text.failed_call(error)}
        return {"device_moved": True}

    async def _bandwidth(self, peer: str, device: bool, seconds: float, timeout: float) -> dict[str, Any]:
        """Measure the rate to a peer with random data, which cannot be compressed."""

        async def send(block: Any) -> float:
            began = time.monotonic()
            await send_recv(comm, op="daskslurm_sink", data=to_serialize(block))
            return time.monotonic() - began

        try:
            async with self._connection(peer, timeout) as comm:
                data = os.urandom(_HOST_BLOCK)
                block = _device_block(data) if device else data
                await send(block if device else b"")  # The first use of a pool registers it.
                while device and len(block) < _LARGEST_BLOCK and await send(block) < _QUICK:
                    block = _device_block(data * (4 * len(block) // len(data)))
                sent = 0
                spent = 0.0
                while spent < seconds:
                    spent += await send(block)
                    sent += len(block)
                lanes = probes.find_lanes(comm).get("lanes", [])
                return {"rate": sent / spent, "lanes": lanes, "peer_access": device and probes.reaches_next_gpu()}
        except Exception as error:
            return {"error": text.failed_call(error)}

    def _sink(self, data: Any) -> None:
        """Discard the data of a bandwidth measurement."""

    def _checksum(self, data: Any) -> int:
        return zlib.crc32(bytes(data))
