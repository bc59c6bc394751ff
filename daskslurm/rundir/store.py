"""Write files atomically, and read files that another host wrote."""

import errno
import itertools
import json
import os
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from daskslurm import codec, polling, text
from daskslurm.errors import DaskSlurmError
from daskslurm.rundir.records import FORMAT

T = TypeVar("T")
_RESERVED = 65536
_STALE_TRIES = 14  # in about 2.5 s


class Unreadable(DaskSlurmError):
    """A record exists but cannot be used."""


class StaleFileError(Unreadable):
    """The file system fails to answer for now."""


def damaged(path: Path) -> Unreadable:
    return Unreadable(f"{text.path(path)} is damaged", "delete that file")


def _reserved_for(path: Path) -> Path:
    return path.with_name(f".{path.name}.reserved")


def reserve(path: Path) -> None:
    with suppress(OSError):  # The data is random, or a file system that compresses would keep no space for it.
        write_whole(_reserved_for(path), secrets.token_hex(_RESERVED // 2))


def release(path: Path) -> None:
    with suppress(OSError):
        _reserved_for(path).unlink()


def write_whole(path: Path, content: str | bytes, replace: bool = True, durable: bool = False) -> None:
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(os.fsencode(content))
            if durable:
                file.flush()
                os.fsync(file.fileno())
        (os.replace if replace else os.link)(draft, path)
    except FileExistsError:
        if draft.stat().st_nlink < 2:  # NFS reports that for our own link too, if it had to send the request again.
            raise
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


def _retry_stale_handles(path: Path, call: Callable[[], T]) -> T:
    """Retry a call. NFS answers ESTALE when another host has replaced a file, which is not absent."""
    for pause in itertools.islice(polling.pauses(), _STALE_TRIES):
        try:
            return call()
        except OSError as error:
            if error.errno not in (errno.ESTALE, errno.EIO):
                raise
            problem = error.strerror
        time.sleep(pause)
    raise StaleFileError(f"cannot read {text.path(path)}: {problem}", "try again once its file system has recovered")


def listing(directory: Path) -> list[str]:
    """List a directory. NFS remembers for a minute that a name was missing, and listing its parent clears that."""
    for attempt in range(2):
        try:
            return _retry_stale_handles(directory, lambda: os.listdir(directory))
        except OSError:
            if attempt or directory == directory.parent or directory.name not in listing(directory.parent):
                break
    return []


def _content(path: Path) -> bytes:
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:  # It may be a pipe.
        # A record names a command to run, or an address to trust.
        if os.fstat(file.fileno()).st_uid != os.geteuid():
            raise Unreadable(f"{text.path(path)} is another account's", "set DASKSLURM_HOME to your own directory")
        return file.read() or b""


def read_bytes(path: Path) -> bytes | None:
    """Return None only if there is no such file. Raise `Unreadable` if it cannot be read."""
    if not os.path.exists(path) and path.name not in listing(path.parent):
        return None
    try:
        return _retry_stale_handles(path, lambda: _content(path))
    except FileNotFoundError:
        return None
    except OSError as error:
        raise Unreadable(f"cannot read {text.path(path)}: {error.strerror}", "repair or delete it") from None


def check_format(path: Path, version: Any, newest: int = FORMAT) -> None:
    if int(version) > newest:
        raise Unreadable(f"{text.path(path)} was written by a newer daskslurm", "upgrade daskslurm")


def read_record(path: Path) -> dict[str, Any] | None:
    """Return None only if there is no such record. Raise `Unreadable` if it cannot be used."""
    if (content := read_bytes(path)) is None:
        return None
    try:
        record = json.loads(content)
        check_format(path, record["format"])
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise damaged(path) from None
    return dict(record)


def load_record(path: Path, kind: type[T]) -> T | None:
    record = read_record(path)
    try:
        return None if record is None else codec.load(kind, record)
    except ValueError:
        raise damaged(path) from None
