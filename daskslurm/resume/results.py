"""How a worker runs one item and hands over its result, and how the client loads that again."""

import io
import os
import pkgutil
import re
import socket
import sys
import time
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from daskslurm.resume import step, store

# A result is its pickle, or if that is large, the name of its file, its CRC-32, and the offset and length of each part.
Stored = bytes | tuple[str, int, list[tuple[int, int]]]
_SCRIPTS = ("__main__", "__mp_main__")
_LARGE = 2**17
_LONGEST_WRITE = 2**28  # Linux appends this much in one piece, whatever other processes of the host append.


@dataclass(frozen=True)
class NotStored:
    """The item was not started, since the job is ending, or with an `error`, its result could not be written."""

    error: OSError | None = None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    script_classes: Collection[str]

    def reducer_override(self, value: Any) -> Any:
        """Refer to the script's classes by name, so that results of an earlier run are instances of today's."""
        if isinstance(value, type) and value.__module__ in _SCRIPTS and value.__qualname__ in self.script_classes:
            return pkgutil.resolve_name, (f"__main__:{value.__qualname__}",)
        return super().reducer_override(value)


def script_classes() -> frozenset[str]:
    members = list(vars(sys.modules["__main__"]).items())
    return frozenset(name for name, value in members if isinstance(value, type) and value.__qualname__ == name)


def dumps(value: object, script_classes: Collection[str] = ()) -> bytes:
    pickler = _Pickler(stream := io.BytesIO(), protocol=5)
    pickler.script_classes = script_classes
    pickler.dump(value)
    return stream.getvalue()


@dataclass(frozen=True)
class RunItem:
    function: Callable[..., Any]
    directory: str
    script_classes: Collection[str]

    def __call__(self, *arguments: Any) -> Stored | NotStored:
        if step.is_ending():
            time.sleep(1)  # Meanwhile the client withdraws the other items, so that few count as tasks that ran.
            return NotStored()
        content = dumps(self.function(*arguments), self.script_classes)
        try:
            return content if len(content) < _LARGE else self._append(content)
        except OSError as error:
            return NotStored(error)

    def _append(self, content: bytes) -> Stored:
        """Append to this host's file. Appends from several hosts could overwrite each other on NFS."""
        name = f"large-{re.sub(r'[^A-Za-z0-9.-]', '_', socket.gethostname())}.bin"
        parts, rest = [], memoryview(content)
        descriptor = os.open(Path(self.directory, name), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            while rest:
                length = os.write(descriptor, rest[:_LONGEST_WRITE])
                parts.append((os.lseek(descriptor, 0, os.SEEK_CUR) - length, length))
                rest = rest[length:]
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        return name, zlib.crc32(content), parts


def read(directory: Path, stored: Stored) -> bytes | None:
    """Return the result's pickle, or None if its file does not have all of it."""
    if isinstance(stored, bytes):
        return stored
    name, checksum, parts = stored
    try:
        with store.open_private(directory / name) as file:
            content = b"".join(os.pread(file.fileno(), length, offset) for offset, length in parts)
    except FileNotFoundError:
        return None
    return content if zlib.crc32(content) == checksum else None
