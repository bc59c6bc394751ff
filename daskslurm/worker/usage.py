"""The nannies' process measures its workers. Tasks that hold the GIL would slow such reads down inside a worker."""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from daskslurm.node.memory import JobMemory
from daskslurm.process import uptime
from daskslurm.process.optional import optional
from daskslurm.protocol import roles
from daskslurm.protocol.link import Link
from daskslurm.worker.nanny import Nanny

_REPORT_EVERY = 5.0
_SHARE_OF_A_CPU = 0.01  # A node with many processes is sampled less often.
_SCHEDULER_TIMEOUT = 30.0


class UsageReporter:
    """Reports the workers' CPU time and peak memory, including those of workers that have exited."""

    def __init__(self, nannies: list[Nanny], job_memory: JobMemory, agent: Link) -> None:
        self._nannies = nannies
        self._job_memory = job_memory
        self._agent = agent
        self._node_peak = 0
        self._cpu: dict[int, float] = {}  # by worker, with the programs that its tasks have run
        self._queued: dict[Path, int] = {}  # by thread, the nanoseconds for which it has waited for a CPU
        self._peak = (0.0, 0, 0)  # share of the limit, bytes, limit

    def _sample_memory(self) -> None:
        for nanny in self._nannies:
            with suppress(OSError, StopIteration), open(f"/proc/{nanny.pid}/status") as status:
                peak = next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
                limit = nanny.memory_manager.memory_limit or 0
                self._peak = max(self._peak, (peak / (limit or peak), peak, limit))
        self._node_peak = max(self._node_peak, self._job_memory.held())

    def _families(self, with_programs: bool) -> Iterator[list[int]]:
        """Yield each worker's process, followed by its descendants. Finding those takes a scan of all processes."""
        children = defaultdict(list)
        for process in psutil.Process(os.getppid()).children(recursive=True) if with_programs else ():
            with suppress(psutil.Error):
                children[process.ppid()].append(process.pid)
        for family in ([nanny.pid] for nanny in self._nannies if nanny.pid):
            for pid in family:
                family.extend(children[pid])
            yield family

    def _sample_cpu(self, family: list[int]) -> None:
        seconds = 0.0
        for pid in family:
            with suppress(psutil.Error):
                seconds += sum(psutil.Process(pid).cpu_times()[:4])
        self._cpu[family[0]] = max(seconds, self._cpu.get(family[0], 0))

    def _sample_queueing(self, pids: list[int]) -> float:
        """Return the seconds for which the threads have waited for a CPU since the last call."""
        earlier, self._queued = self._queued, {}
        for path in (path for pid in pids for path in _thread_statistics(pid)):
            with suppress(OSError):
                self._queued[path] = int(path.read_text().split()[1])
        return sum(waited - earlier.get(path, 0) for path, waited in self._queued.items()) / 1e9

    async def keep_reporting(self) -> None:
        for family in self._families(with_programs=False):
            self._sample_cpu(family)
        self._cpu[0] = -sum(self._cpu.values())  # The CPU time of the start does not count.
        while True:
            self.report()
            await asyncio.sleep(_REPORT_EVERY)

    def report(self) -> None:
        with optional("gathering the workers' figures", Nanny.warn):
            self._sample_memory()
            for family in self._families(with_programs=False):
                self._sample_cpu(family)
            self._agent.send(roles.WorkerUsage(sum(self._cpu.values()), *self._peak[1:], self._node_peak))

    async def keep_telling_scheduler(self) -> None:
        """Tell the journal how many CPUs the node's workers use, and how many more they would if there were any."""
        pause, cost, has_tasks = 1.0, 0.0, True
        told_at, told = uptime.now(), 0.0
        self._sample_queueing([family[0] for family in self._families(with_programs=False)])
        while self._nannies:
            await asyncio.sleep(max(pause, cost / _SHARE_OF_A_CPU))
            began = time.thread_time()
            families = list(self._families(with_programs=has_tasks))
            for family in families:
                self._sample_cpu(family)
            queued = self._sample_queueing([pid for family in families for pid in family])
            cost = time.thread_time() - began
            elapsed, used = uptime.now() - told_at, sum(self._cpu.values()) - told
            told_at, told = told_at + elapsed, told + used
            nanny = next((one for one in self._nannies if one.pid), None)
            with suppress(OSError):  # A busy scheduler keeps the last figures.
                if nanny:
                    call = nanny.scheduler.daskslurm_cpu_use(
                        name=nanny.name, used=used / elapsed, queued=queued / elapsed, seconds=elapsed
                    )
                    pause, has_tasks = await asyncio.wait_for(call, _SCHEDULER_TIMEOUT)


def _thread_statistics(pid: int) -> list[Path]:
    with suppress(OSError):
        return [Path(f"/proc/{pid}/task/{thread}/schedstat") for thread in os.listdir(f"/proc/{pid}/task")]
    return []
