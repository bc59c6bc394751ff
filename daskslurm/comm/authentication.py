"""The TCP and UCX backends share the key, and the caller's side of the handshake."""

import functools
from pathlib import Path

from distributed.comm.core import FatalCommClosedError

from daskslurm import text
from daskslurm.auth import handshake, key
from daskslurm.errors import DaskSlurmError
from daskslurm.rundir import paths

# A task that holds the GIL stalls its worker's side of the exchange. Dask allows that for five minutes.
HANDSHAKE_TIMEOUT = 300.0
# This maps the near end of each tunnel to the listener's own address.
tunnels: dict[str, str] = {}


@functools.cache
def _key_in(home: Path) -> bytes:
    return key.read_key(home)


def owner_key() -> bytes:
    try:
        return _key_in(paths.home())
    except DaskSlurmError as error:
        raise FatalCommClosedError(f"daskslurm: {error}") from None  # Dask retries after any other error.


async def call(read: handshake.Read, write: handshake.Write, address: str) -> None:
    try:
        await handshake.call(read, write, owner_key(), address, HANDSHAKE_TIMEOUT)
    except handshake.AuthenticationError as refusal:
        _key_in.cache_clear()
        raise FatalCommClosedError(
            f"daskslurm: no connection to {address}: {refusal}; this process uses "
            f"{text.path(key.key_path(paths.home()))}. Connect as the account that started the cluster, with its "
            "DASKSLURM_HOME; through a tunnel, use daskslurm.connect(via=...)"
        ) from None
