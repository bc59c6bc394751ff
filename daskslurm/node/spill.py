"""Choose where workers spill: a private directory, on node-local disk if there is any."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from daskslurm import mounts

_MEMORY = ("tmpfs", "ramfs", "rootfs")
_VARIABLES = ("SLURM_TMPDIR", "LOCAL_SCRATCH", "TMPDIR")
_USUAL = ("/tmp", "/local", "/scratch/local", "/var/tmp")
LOW_SPACE = 16 * 2**20


@dataclass(frozen=True)
class Disk:
    path: str
    filesystem: str = ""
    free: int = 0
    writable: bool = True

    @property
    def kind(self) -> str:
        if self.filesystem in _MEMORY:
            return "memory"
        return "network" if self.filesystem.startswith(mounts.NETWORK) else "local"


def find_disk(wanted: str | None, environ: Mapping[str, str] = os.environ) -> Disk:
    if wanted:
        return _describe(os.path.expandvars(wanted))
    paths = [environ[name] for name in _VARIABLES if environ.get(name)] + list(_USUAL)
    disks = [_describe(path) for path in paths if os.path.isdir(path)] or [_describe("/tmp")]
    if (best := _best(disks)).kind != "memory":
        return best
    # Spilling to memory frees none, so even the network is better.
    return _best([best, *(_describe(path) for path in (environ.get("SCRATCH", ""), ".") if os.path.isdir(path))])


def _best(disks: list[Disk]) -> Disk:
    order = ("local", "network", "memory")
    return min(disks, key=lambda disk: (not disk.writable, disk.free < LOW_SPACE, order.index(disk.kind)))


def _describe(path: str) -> Disk:
    resolved = Path(os.path.realpath(path))
    existing = next(place for place in (resolved, *resolved.parents) if os.path.exists(place))
    if "$" in path or not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        return Disk(path, writable=False)
    filesystem = mounts.filesystem_of(existing, mounts.table())
    return Disk(os.path.abspath(path), filesystem, shutil.disk_usage(existing).free)


def create(parent: str, job: str) -> str:
    os.makedirs(parent, mode=0o700, exist_ok=True)
    return tempfile.mkdtemp(prefix=f"daskslurm-{job}-", dir=parent)


def is_full(directory: str | Path) -> bool:
    try:
        return shutil.disk_usage(directory).free < LOW_SPACE
    except OSError:
        return False
