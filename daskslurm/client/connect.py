"""Connecting to a cluster by its job id or its name."""

from distributed import Client
from distributed.comm.core import FatalCommClosedError

from daskslurm.client import watch
from daskslurm.client.dashboard import link_from_here
from daskslurm.client.linked_client import LinkedClient
from daskslurm.comm import authentication
from daskslurm.errors import DaskSlurmError, UsageError
from daskslurm.jobs import lookup, waiting
from daskslurm.report import dashboard
from daskslurm.settings import kinds

_CONNECT_TIMEOUT = 30.0


def connect(job: int | str | None = None, *, timeout: float | str = "10m", via: str | None = None) -> Client:
    """Wait until a cluster is ready, and return a client of it.

    Args:
        job: The cluster's job id or name. Leave it out if you have one live cluster.
        timeout: How long to wait for the cluster, in seconds or as text such as `"1h"`.
        via: The near end of a tunnel to the scheduler, as `"localhost:PORT"`.

    Raises:
        DaskSlurmError: The cluster has failed, has ended, or was not ready in time. The message gives the root cause.

    Example:
        ```python
        client = daskslurm.connect(4711)
        client.submit(sum, [1, 2]).result()
        ```
    """
    seconds = kinds.parse(kinds.TIMEOUT, timeout, "timeout")
    if via is not None and not via.rpartition(":")[2].isdigit():
        raise UsageError(f"bad value {via!r} for via", 'use "localhost:PORT"')
    current, ready = waiting.until_ready(lookup.find(job), seconds)
    scheme, _, location = ready.address.partition("://")
    if via:
        authentication.tunnels[via] = location
    connect_timeout = min(max(seconds, 2), _CONNECT_TIMEOUT)
    address = f"{scheme}://{via or location}"
    watch.watch(address, current.run)
    # Through a tunnel, the scheduler's address may be some other machine's on this host's own network.
    link = dashboard.link if via else link_from_here
    try:
        hold = None if via else waiting.hold(current)[1]
        return LinkedClient(address, lambda: link(ready), connect_timeout, hold)
    except OSError as error:
        if not (current := lookup.find(current.job.full_id)).live:
            raise waiting.why_gone(current) from None
        fix = f"forward a port to it with `ssh -L PORT:{location} LOGIN_NODE`, and pass via='localhost:PORT'"
        fix += "; on a login node, start the cluster with a --public-interface that it reaches"
        cause = f"cannot connect to the scheduler at {via or location}: {str(error) or 'no answer'}"
        # A scheduler that has refused the handshake was reached, and that error has its own fix.
        raise DaskSlurmError(cause, "" if isinstance(error, FatalCommClosedError) else fix) from None
