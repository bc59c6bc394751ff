"""Dask's worker, with its HTTP port shut and with handlers for the checks before "ready"."""

import asyncio
import importlib
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import distributed
from distributed.protocol.serialize import to_serialize

from daskslurm.runtime import probes
from daskslurm.runtime.strict import StrictPreloads

_BLOCK = 4 * 2**20


class Worker(distributed.Worker):
    def __init__(
        self, *args: Any, serve_http: bool, imports: Sequence[str], cpus: Sequence[int] = (), **kwargs: Any
    ) -> None:
        if cpus:  # before any thread, pool or CUDA context exists
            os.sched_setaffinity(0, cpus)
        with suppress(OSError):  # short of memory, the kernel should take a worker: it can be restarted
            Path("/proc/self/oom_score_adj").write_text("800")
        if kwargs.get("protocol") == "ucx":
            from daskslurm.runtime import comm_ucx

            comm_ucx.serve_open_scheme()
        for name in imports:
            importlib.import_module(name)
        super().__init__(*args, **kwargs)
        self.preloads = StrictPreloads(self.preloads)
        self._serve_http = serve_http
        self.handlers.update(
            daskslurm_probe=self._probe, daskslurm_bandwidth=self._bandwidth, daskslurm_sink=self._sink
        )

    def start_http_server(self, routes: Any, dashboard_address: Any, *args: Any, **kwargs: Any) -> None:
        if self._serve_http:
            super().start_http_server(routes, dashboard_address, *args, **kwargs)
        else:  # Dask expects a server to exist
            super().start_http_server([], "127.0.0.1:0")
            self.http_server.stop()

    async def close_gracefully(self, restart: bool | None = None, reason: str = "worker-close-gracefully") -> None:
        """As at the end of its lifetime. The nanny would take the exit for a death."""
        if self.nanny:
            await self.rpc(str(self.nanny)).daskslurm_retiring()
        await super().close_gracefully(restart, reason)

    async def _probe(self, peer: str | None, gpu: bool, patience: float) -> dict[str, Any]:
        found = probes.find_gpu() if gpu else {}
        if not peer:
            return found
        try:
            async with asyncio.timeout(patience):
                comm = await self.rpc.connect(peer)
                try:
                    await comm.write({"op": "identity", "reply": True})
                    await comm.read()
                    return found | (probes.find_lanes(comm) if peer.startswith("ucx") else {})
                finally:
                    self.rpc.reuse(peer, comm)
        except OSError as error:
            return found | {"unreachable": str(error) or "no answer"}

    async def _bandwidth(self, peer: str, seconds: float) -> float:
        """Bytes per second to `peer`. The data is random, so compression cannot flatter the link."""
        block = to_serialize(os.urandom(_BLOCK))
        await self.rpc(peer).daskslurm_sink(data=b"")
        sent, start = 0, time.monotonic()
        while time.monotonic() - start < seconds:
            await self.rpc(peer).daskslurm_sink(data=block)
            sent += _BLOCK
        return sent / (time.monotonic() - start)

    def _sink(self, data: bytes) -> int:
        return len(data)
