"""How the tests run commands in the guests, as the ordinary account there."""

import os
import shlex
import sys
from pathlib import Path

from tests.lab.guests import UCX_VARIABLE

# The guests are some fifty times slower than real machines. One time-out has to be raised for that.
SLOW_MACHINE = {
    "DASK_DASKSLURM__NODE_TIMEOUT": "120s",  # UCX's first connection, in the proof, takes over 30 s.
    # The rest only saves emulated work: smaller queues, no cache to fill, and less periodic sampling.
    **{f"UCX_{kind}_VERBS_RX_QUEUE_LEN": "256" for kind in ("RC", "UD")},
    **{f"UCX_{kind}_VERBS_TX_BUFS_GROW": "64" for kind in ("RC", "UD")},
    "DASK_DASKSLURM__IMPORT_CACHE": "off",
    "DASK_DASKSLURM__TUNING": "off",
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "5s",
    "DASK_DISTRIBUTED__WORKER__MEMORY__MONITOR_INTERVAL": "5s",
}


def as_owner(guests, command, ucx=True, **variables):
    """Return a line of bash that runs the command in the owner's home."""
    path = [str(Path(sys.executable).parent), *[f"{os.environ[UCX_VARIABLE]}/bin"] * ucx, "/usr/bin", "/bin"]
    environ = SLOW_MACHINE | variables
    environ |= {"PATH": ":".join(path), "HOME": guests.home, "SLURM_CONF": "/shared/slurm.conf"}
    become = ["setpriv", "--reuid=61001", "--regid=61001", "--clear-groups", "env", "-i", "-C", guests.home]
    return f"{shlex.join([*become, *(f'{name}={value}' for name, value in environ.items())])} {command}"


def sent_packets(guests, node="n1"):
    return int(guests.root(node, "cat /sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts"))
