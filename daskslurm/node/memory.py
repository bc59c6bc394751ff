"""Measure how much memory the job holds on this node, and how much more it can take."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

import psutil

from daskslurm.node import cgroup, sysfs

_LIST_EVERY = 2.0


def physical() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class JobMemory:
    """Track the job's memory. `memory` is its limit here, and `top` is the process that all of ours descend from."""

    def __init__(self, memory: int, top: int) -> None:
        self.memory = memory
        self._top = top
        self._limits = cgroup.memory_limits()
        enforced = min([physical(), *self._limits.values()])
        # Without a cgroup, Slurm may add up the processes from time to time, and end the job.
        self._adds_up = memory < 0.9 * enforced
        self._processes: list[psutil.Process] = []
        self._listed_at = 0.0

    def left(self) -> int:
        amounts = [limit - cgroup.memory_held(path) for path, limit in self._limits.items()]
        if available := re.search(r"MemAvailable: *(\d+)", sysfs.read(Path("/proc/meminfo"))):
            amounts.append(int(available[1]) * 1024)
        return min([self.memory - (self._added_up() if self._adds_up else 0), *amounts])

    def held(self) -> int:
        """Return what the job's cgroup holds, or without one, what our processes and their programs do."""
        own = [cgroup.memory_held(path) for path, limit in self._limits.items() if limit <= 1.1 * self.memory]
        return max(own) if own else self._added_up()

    def _added_up(self) -> int:
        if time.monotonic() > self._listed_at + _LIST_EVERY:
            self._listed_at = time.monotonic()
            with suppress(psutil.Error):
                self._processes = psutil.Process(self._top).children(recursive=True)
        total = 0
        for process in self._processes:
            with suppress(psutil.Error):
                total += process.memory_info().rss
        return total
