"""What the TCP and UCX backends share: the key, and the caller's side of the handshake."""

import functools
from pathlib import Path

from distributed.comm.core import FatalCommClosedError

from daskslurm import text
from daskslurm.auth import handshake, key
from daskslurm.errors import DaskSlurmError
from daskslurm.rundir import paths

# A task that holds the GIL stalls its worker's side of the exchange. Dask allows that for five minutes.
PATIENCE = 300.0
# The address that was dialled -> the listener's own, where a tunnel lies between them.
tunnels: dict[str, str] = {}


@functools.cache
def _key_in(home: Path) -> bytes:
    return key.read_key(home)


def owner_key() -> bytes:
    try:
        return _key_in(paths.home())
    except DaskSlurmError as error:
        raise FatalCommClosedError(f"daskslurm: {error}") from None  # the one error that Dask does not retry


async def call(read: handshake.Read, write: handshake.Write, address: str) -> None:
    try:
        await handshake.call(read, write, owner_key(), address, PATIENCE)
    except handshake.Refused as refusal:
        _key_in.cache_clear()
        raise FatalCommClosedError(
            f"daskslurm: no connection to {address}: {refusal}; this process uses "
            f"{text.path(key.key_path(paths.home()))}. Connect as the account that started the cluster, with its "
            "DASKSLURM_HOME; through a tunnel, use daskslurm.connect(via=...)"
        ) from None
