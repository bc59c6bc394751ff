"""Read the limits of this process's cgroup and its parents, in version 1 or 2."""

import math
import re
import signal
from pathlib import Path

from daskslurm.node import sysfs

PROC = Path("/proc/self")


def _directories(controller: str, proc: Path) -> list[Path]:
    """Return the directories of this process's cgroup and its parents, innermost first."""
    memberships = [line.split(":", 2) for line in sysfs.read(proc / "cgroup").splitlines()]
    first_version = [path for _, controllers, path in memberships if controller in controllers.split(",")]
    paths = first_version or [path for _, controllers, path in memberships if not controllers]
    for line in reversed(sysfs.read(proc / "mountinfo").splitlines()):
        mount, _, details = line.partition(" - ")
        kind, options = details.split()[0], details.split()[-1].split(",")
        is_ours = (kind == "cgroup" and controller in options) if first_version else kind == "cgroup2"
        if paths and is_ours:
            root, top = map(Path, mount.split()[3:5])
            # A container mounts only its own branch, under which the full path does not exist.
            inner = top / Path(paths[0]).relative_to(root) if Path(paths[0]).is_relative_to(root) else top
            return [path for path in (inner, *inner.parents) if path.is_relative_to(top)]
    return []


def memory_limits(proc: Path = PROC) -> dict[Path, int]:
    """Return the memory limit of each cgroup that has one."""
    files = ("memory.limit_in_bytes", "memory.max", "memory.high")
    found = {}
    for path in _directories("memory", proc):
        if limits := [limit for name in files if (limit := sysfs.number(path / name)) and limit < 2**62]:
            found[path] = min(limits)
    return found


def memory_limit(proc: Path = PROC) -> int | None:
    return min(memory_limits(proc).values(), default=None)


def memory_held(path: Path) -> int:
    """Return a cgroup's memory use, without the cached files that the kernel can drop."""
    amounts = re.findall(r"^(total_rss|total_shmem|anon|shmem) (\d+)", sysfs.read(path / "memory.stat"), re.MULTILINE)
    first_version = [amount for name, amount in amounts if name.startswith("total_")]
    return sum(map(int, first_version or (amount for _, amount in amounts)))


def cpu_quota(proc: Path = PROC) -> int | None:
    quotas = []
    for path in _directories("cpu", proc):
        pair = sysfs.read(path / "cpu.max").split()
        quota, period = pair or (
            sysfs.read(path / "cpu.cfs_quota_us"),
            sysfs.read(path / "cpu.cfs_period_us"),
        )
        if quota.isdecimal() and period.isdecimal():
            quotas.append(math.ceil(int(quota) / int(period)))
    return min(quotas, default=None)


def oom_kills(proc: Path = PROC) -> int:
    """Return the number of out-of-memory kills in the innermost cgroup that counts them."""
    for path in _directories("memory", proc):
        events = sysfs.read(path / "memory.events") or sysfs.read(path / "memory.oom_control")
        if match := re.search(r"^oom_kill (\d+)", events, re.MULTILINE):
            return int(match[1])
    return 0


class OomKills:
    """Match the kernel's count of out-of-memory kills with the processes that we see die."""

    def __init__(self) -> None:
        self._explained = oom_kills()

    def explain(self, code: int) -> bool:
        """Return whether the kernel killed a process that ended with `code`. Each kill explains one death."""
        if code not in (-signal.SIGKILL, 128 + signal.SIGKILL) or oom_kills() <= self._explained:
            return False
        self._explained += 1
        return True
