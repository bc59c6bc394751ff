"""What scripts and notebooks call."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from daskslurm.errors import DaskSlurmError, UsageError
from daskslurm.rundir import paths
from daskslurm.settings import kinds

if TYPE_CHECKING:
    from distributed import Client

_CONNECT_DEADLINE = 30.0


def ending() -> bool:
    """Inside the command: is the job's time limit near, or has it been warned by a signal?"""
    local = os.environ.get(paths.ENDING_VARIABLE)
    if local and os.path.isdir(os.path.dirname(local)):  # the command may have passed the variable to another node
        return os.path.exists(local)
    run = os.environ.get(paths.RUN_VARIABLE)
    return bool(run and paths.RunDirectory(Path(run)).ending_flag.exists())


def connect(job: int | str | None = None, *, timeout: float | str = "10m", via: str | None = None) -> "Client":
    """Wait until the cluster of `job` is ready, and return a client of it.

    `job` is an id or a name; leave it out if you have one live cluster. `via="localhost:PORT"` names the near end
    of a tunnel to the scheduler. Raises `DaskSlurmError`, with the root cause if the cluster has failed.
    """
    from daskslurm.jobs import lookup, waiting
    from daskslurm.report import dashboard
    from daskslurm.runtime import guard, watch
    from daskslurm.runtime.linked_client import LinkedClient

    seconds = kinds.parse(kinds.TIMEOUT, timeout, "timeout")
    if via is not None and not via.rpartition(":")[2].isdigit():
        raise UsageError(f"bad value {via!r} for via", 'use "localhost:PORT"')
    now, ready = waiting.until_ready(lookup.find(job), seconds)
    scheme, _, location = ready.address.partition("://")
    if via:
        guard.tunnels[via] = location
    deadline = min(max(seconds, 2), _CONNECT_DEADLINE)
    address = f"{scheme}://{via or location}"
    watch.watch(address, now.run)
    try:
        return LinkedClient(address, lambda: dashboard.link_from_here(ready), deadline)
    except OSError as error:
        if not (now := lookup.find(now.job.full_id)).live:
            raise waiting.why_gone(now) from None
        fix = f"forward a port to it with `ssh -L PORT:{location} LOGIN_NODE`, and pass via='localhost:PORT'"
        fix += "; on a login node, start the cluster with a --public-interface that it reaches"
        cause = f"cannot connect to the scheduler at {via or location}: {str(error) or 'no answer'}"
        raise DaskSlurmError(cause, "" if "daskslurm: " in str(error) else fix) from None
