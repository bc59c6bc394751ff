"""The scheduler runs the checks before the cluster is ready, and `doctor`'s measurements."""

import asyncio
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from daskslurm import codec, text
from daskslurm.plan.findings import Finding, Measurement, Probe
from daskslurm.scheduler.jobs import is_cuda
from daskslurm.scheduler.scheduler import Scheduler

_BANDWIDTH_SECONDS = 1.0
# A worker's own time-out comes first, since it can say which peer did not answer.
_GRACE = 5.0
_MAX_PEERS = 2


class Checks:
    def __init__(self, scheduler: Scheduler, node_timeout: float) -> None:
        self._scheduler = scheduler
        self._node_timeout = node_timeout

    async def verify(self, probes: Sequence[Probe]) -> tuple[Finding, ...]:
        findings = await asyncio.gather(*map(self._probe, probes))
        # Device memory goes last, so that a worker that it crashes is not taken for one behind a firewall.
        if not any({"silent", "unreachable", "gpu_error", "device_error"} & one.keys() for one in findings):
            moved = await asyncio.gather(*map(self._probe_device, probes))
            findings = [first | second for first, second in zip(findings, moved, strict=True)]
        return tuple(codec.load(Finding, one) for one in findings)

    async def verify_outward(self, probes: Sequence[Probe]) -> tuple[Finding, ...]:
        """Probe the connections to other jobs. A worker that finds no peer there gets no finding."""
        return tuple(finding for finding in await asyncio.gather(*map(self._call_outward, probes)) if finding)

    async def _call_outward(self, probe: Probe) -> Finding | None:
        """Probe a worker of another job. It may be busy or leaving, so a second one is tried."""
        scheduler = self._scheduler
        finding = None
        if not (caller := scheduler.workers.get(scheduler.aliases.get(probe.worker, ""))):
            return Finding(probe.worker, silent="it is gone")
        peers = random.sample(list(scheduler.running), len(scheduler.running))
        peers.sort(key=lambda one: (one.host == caller.host, is_cuda(one) != probe.cuda, bool(one.processing)))
        for peer in [one for one in peers if one.name in scheduler.aliases and isinstance(one.name, str)][:_MAX_PEERS]:
            gpu_peers = (str(peer.name),) if probe.cuda and is_cuda(peer) else ()
            (found,) = await self.verify([replace(probe, peer=str(peer.name), gpu_peers=gpu_peers)])
            if peer.address in scheduler.workers:
                finding = replace(found, same_host=peer.host == caller.host)
                if not (found.silent or found.unreachable or found.device_error):
                    break
        return finding

    async def measure(self, links: Sequence[Measurement]) -> tuple[Measurement, ...]:
        """Measure one link at a time, since links that share cables would slow each other."""
        return tuple([codec.load(Measurement, codec.fields(link) | await self._bandwidth(link)) for link in links])

    async def _ask(self, worker: str, question: str, rounds: int = 1, **details: Any) -> dict[str, Any]:
        async with asyncio.timeout(rounds * self._node_timeout + _GRACE):
            handle = self._scheduler.rpc(self._address(worker))
            return dict(await getattr(handle, f"daskslurm_{question}")(timeout=self._node_timeout, **details))

    def _address(self, worker: str) -> str:
        if worker not in self._scheduler.aliases:
            raise ConnectionError(f"worker {worker} is gone")
        return str(self._scheduler.aliases[worker])

    async def _probe(self, probe: Probe) -> dict[str, Any]:
        worker = probe.worker
        peer = probe.peer
        names = {"worker": worker, "peer": peer}
        try:
            address = peer and self._address(peer)
            details = {"peer": address, "gpu": probe.gpu, "cuda": probe.cuda}
            return names | await self._ask(worker, "probe", rounds=2 if probe.gpu else 1, **details)
        except OSError as error:
            return names | {"silent": text.failed_call(error)}

    async def _probe_device(self, probe: Probe) -> dict[str, Any]:
        if not probe.gpu_peers:
            return {}
        try:
            peers = [self._address(peer) for peer in probe.gpu_peers]
            return await self._ask(probe.worker, "probe_device", rounds=len(peers), peers=peers)
        except OSError:
            return {"device_error": "a worker died or hung as it sent a buffer"}

    async def _bandwidth(self, link: Measurement) -> dict[str, Any]:
        try:
            peer = self._address(link.peer)
            return await self._ask(link.worker, "bandwidth", peer=peer, device=link.device, seconds=_BANDWIDTH_SECONDS)
        except OSError as error:
            return {"error": text.failed_call(error)}
