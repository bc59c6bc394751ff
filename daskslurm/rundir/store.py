"""Writing a file whole, and reading one that another host wrote."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from daskslurm import codec, text
from daskslurm.errors import DaskSlurmError
from daskslurm.rundir.records import FORMAT

T = TypeVar("T")
_RESERVED = 65536


class Unreadable(DaskSlurmError):
    """A record that is there, and cannot be used."""


def _damaged(path: Path) -> Unreadable:
    return Unreadable(f"{text.path(path)} is damaged", "delete that file")


def _reserved_for(path: Path) -> Path:
    return path.with_name(f".{path.name}.reserved")


def reserve(path: Path) -> None:
    with suppress(OSError):  # random, or a file system that compresses would keep no space for it
        write_whole(_reserved_for(path), secrets.token_hex(_RESERVED // 2))


def release(path: Path) -> None:
    with suppress(OSError):
        _reserved_for(path).unlink()


def write_whole(path: Path, content: str, replace: bool = True) -> None:
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(content)
        (os.replace if replace else os.link)(draft, path)
    finally:
        with suppress(FileNotFoundError):
            draft.unlink()


def _write_in_reserved_space(path: Path, content: str) -> bool:
    try:
        with _reserved_for(path).open("r+") as file:
            file.write(content)
            file.truncate()
        _reserved_for(path).replace(path)
    except FileNotFoundError:
        return False
    return True


def encoded(record: object) -> str:
    return json.dumps({"format": FORMAT, **codec.plain(record)}, indent=1)


def write_record(path: Path, record: object) -> None:
    content = encoded(record)
    try:
        if not _write_in_reserved_space(path, content):
            write_whole(path, content)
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
                raise Unreadable(f"{text.path(path)} is another account's", "set DASKSLURM_HOME to your own directory")
            record = json.load(file)
        version = int(record["format"])
    except OSError:
        return None
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise _damaged(path) from None
    if version > FORMAT:
        raise Unreadable(f"{text.path(path)} was written by a newer daskslurm", "upgrade daskslurm")
    return dict(record)


def load_record(path: Path, kind: type[T]) -> T | None:
    record = read_record(path)
    try:
        return None if record is None else codec.load(kind, record)
    except (TypeError, ValueError):
        raise _damaged(path) from None


def pauses(first: float = 0.02, longest: float = 1.0) -> Iterator[float]:
    """Back-off for polling."""
    while True:
        yield first
        first = min(first * 1.3, longest)
