"""Write the scheduler file in Dask's format. It is whole or absent, and a live cluster's is never replaced."""

import json
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

from daskslurm import text
from daskslurm.errors import DaskSlurmError
from daskslurm.rundir import store
from daskslurm.rundir.records import Ready

_FILE_START = '{"type":"Scheduler"'
_USE_ANOTHER_FILE = "pass another --scheduler-file"


def _content(path: Path) -> str | None:
    try:
        with path.open(errors="replace") as file:
            return file.read(2**24)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise DaskSlurmError(
            f"cannot use {text.path(path)} as the scheduler file: {error.strerror}", _USE_ANOTHER_FILE
        ) from None


def _parsed(content: str | None) -> dict[str, Any]:
    with suppress(ValueError, TypeError):
        return dict(json.loads(content or ""))
    return {}


def _is_listening(address: str) -> bool:
    host, _, port = address.rpartition("://")[2].rpartition(":")
    try:
        socket.create_connection((host, int(port)), timeout=2).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True


def clear(path: Path) -> None:
    """Remove what a dead scheduler left, so that clients wait for the new one."""
    shown = text.path(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise DaskSlurmError(f"{shown} is not a regular file", _USE_ANOTHER_FILE)
    if (content := _content(path)) is not None:
        start = "".join(content[:200].split())
        whole = _parsed(content)
        half_written = not whole and (start.startswith(_FILE_START) or _FILE_START.startswith(start))
        is_schedulers = whole.get("type") == "Scheduler" or "://" in str(whole.get("address"))
        if not (half_written or is_schedulers):
            raise DaskSlurmError(f"{shown} exists and is not a scheduler file", _USE_ANOTHER_FILE)
        if _is_listening(address := str(whole.get("address", ""))):
            raise DaskSlurmError(
                f"{shown} belongs to a live cluster at {address}", f"stop that one, or {_USE_ANOTHER_FILE}"
            )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
    except OSError as error:
        raise DaskSlurmError(f"cannot write the scheduler file {shown}: {error.strerror}", _USE_ANOTHER_FILE) from None
    if not os.access(path.parent, os.W_OK):
        raise DaskSlurmError(f"cannot write the scheduler file {shown}: Permission denied", _USE_ANOTHER_FILE)


def publish(ready: Ready) -> None:
    path = Path(ready.scheduler_file)
    identity = {
        "type": "Scheduler",
        "id": ready.scheduler_id,
        "address": ready.address,
        "services": {"dashboard": ready.dashboard_port},
        "workers": {},
    }
    try:
        store.write_whole(path, json.dumps(identity, indent=2), replace=False)
    except FileExistsError:
        raise DaskSlurmError(f"another cluster has just written {text.path(path)}", _USE_ANOTHER_FILE) from None
    except OSError as error:
        raise DaskSlurmError(f"cannot write {text.path(path)}: {error.strerror}", _USE_ANOTHER_FILE) from None


def withdraw(ready: Ready) -> None:
    path = Path(ready.scheduler_file)
    with suppress(OSError, DaskSlurmError):
        if _parsed(_content(path)).get("id") == ready.scheduler_id:
            path.unlink()
