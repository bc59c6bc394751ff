"""Writing a file whole, and reading one that another host wrote."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from daskslurm import codec, text
from daskslurm.errors import DaskSlurmError
from daskslurm.rundir.records import FORMAT


def write_whole(path: Path, content: str, replace: bool = True) -> None:
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(content)
        (os.replace if replace else os.link)(draft, path)
    finally:
        with suppress(FileNotFoundError):
            draft.unlink()


def write_record(path: Path, record: object) -> None:
    try:
        write_whole(path, json.dumps({"format": FORMAT, **codec.plain(record)}, indent=1))
    except OSError as error:
        fix = "free some space there, or set DASKSLURM_HOME to another directory that all nodes see"
        raise DaskSlurmError(f"cannot write {text.path(path)}: {error.strerror}", fix) from None


def listing(directory: Path) -> list[str]:
    """NFS remembers for a minute that a name was missing; listing its directory makes it look again."""
    for attempt in range(2):
        try:
            return os.listdir(directory)
        except OSError:
            if attempt or directory == directory.parent or directory.name not in listing(directory.parent):
                break
    return []


def read_record(path: Path) -> dict[str, Any] | None:
    if not os.path.exists(path) and path.name not in listing(path.parent):
        return None
    try:
        with path.open() as file:
            # A record names a command to run, or an address to trust.
            if os.fstat(file.fileno()).st_uid != os.geteuid():
                raise DaskSlurmError(
                    f"{text.path(path)} is another account's", "set DASKSLURM_HOME to your own directory"
                )
            record = json.load(file)
        version = int(record["format"])
    except OSError:
        return None
    except (ValueError, KeyError, TypeError):
        raise DaskSlurmError(f"{text.path(path)} is damaged", "delete that file") from None
    if version > FORMAT:
        raise DaskSlurmError(f"{text.path(path)} was written by a newer daskslurm", "upgrade daskslurm")
    return dict(record)


def pauses(first: float = 0.02, longest: float = 1.0) -> Iterator[float]:
    """Back-off for polling."""
    while True:
        yield first
        first = min(first * 1.3, longest)
