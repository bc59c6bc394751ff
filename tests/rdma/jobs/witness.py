"""A worker's preload that records, without daskslurm's help, the file systems and the memory limit that it has."""

import json
import os
import socket
import subprocess
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")


def filesystem(path):
    return subprocess.check_output(["stat", "--file-system", "--format=%T", path], text=True).strip()


def dask_setup(worker):
    job, node = os.environ["SLURM_JOB_ID"], socket.gethostname()
    membership = Path("/proc/self/cgroup").read_text().strip()
    own = CGROUPS / membership.removeprefix("0::/")
    limits = [path.read_text() for group in (own, *own.parents) if (path := group / "memory.max").exists()]
    seen = {
        "filesystems": [filesystem(path) for path in (".", Path.home() / ".daskslurm", CGROUPS)],
        "cgroup": membership,
        "cgroup_limit": min((int(limit) for limit in limits if limit != "max\n"), default=None),
        "worker_limit": worker.memory_manager.memory_limit,
    }
    (Path.home() / f"seen-{job}-{node}.json").write_text(json.dumps(seen))
