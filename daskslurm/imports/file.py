"""The cache's file holds a header, the entries one after another, and an index.

An entry stands for one path: the code of a .py file, the listing of a directory (whose path ends in a slash), or the
bytes of any other file.
"""

import marshal
import os
import stat
import struct
import sys
import zlib
from collections.abc import Iterable
from typing import Any, BinaryIO, NamedTuple

MOST_BYTES = 128 * 2**20
_MAGIC = b"dsimport"
_HEADER = struct.Struct("<8sQQI")  # the magic, and the index's offset, length and checksum
_FORMAT = 1

Signature = tuple[int, int, int, int]


class Refused(Exception):
    """The file is damaged, or is not the owner's alone."""


class Entry(NamedTuple):
    signature: Signature
    early: bool  # It is true if a fork server has used the entry.
    offset: int
    length: int
    checksum: int


def _identity() -> str:
    return repr((_FORMAT, sys.prefix, sys.version, os.uname().machine, sys.flags.optimize))


def name() -> str:
    """Return the name of this environment's cache file."""
    return f"{zlib.crc32(_identity().encode()):08x}.cache"


def signature(path: str) -> Signature | None:
    """Return a path's signature. It includes the change time, which no installer or editor can set back."""
    try:
        if path.endswith("/"):
            descriptor = os.open(path, os.O_RDONLY)  # NFS then asks its server, as it would for a listing.
            try:
                found = os.fstat(descriptor)
            finally:
                os.close(descriptor)
        else:
            found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def require_private(found: os.stat_result) -> None:
    if found.st_uid != os.geteuid():
        raise Refused("belongs to another account")
    if found.st_mode & 0o077:
        raise Refused("is open to other accounts")


def open_private(path: str, flags: int) -> int:
    """Open a plain file, and refuse it unless it and its directory are private to this account."""
    directory = os.open(os.path.dirname(path), os.O_PATH | os.O_DIRECTORY)
    try:
        require_private(os.fstat(directory))
        descriptor = os.open(os.path.basename(path), flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory)
    finally:
        os.close(directory)
    try:
        require_private(found := os.fstat(descriptor))
        if not stat.S_ISREG(found.st_mode):
            raise Refused("is not a plain file")
    except (OSError, Refused):
        os.close(descriptor)
        raise
    return descriptor


class Cache:
    """Reads a cache file. It is empty if the file is absent or refused, and in the second case has a `problem`."""

    def __init__(self, path: str) -> None:
        self.generation = self.problem = ""
        self.size = 0
        self._index: dict[str, tuple[Any, ...]] = {}
        try:
            self._descriptor = open_private(path, os.O_RDONLY)
            self._read_index()
        except FileNotFoundError:
            pass
        except OSError as error:
            self.problem = f"cannot be read ({error.strerror})"
        except Refused as error:
            self.problem = str(error)

    def _read_index(self) -> None:
        magic, *place = _HEADER.unpack(os.pread(self._descriptor, _HEADER.size, 0).ljust(_HEADER.size))
        if magic != _MAGIC or max(place[:2]) > MOST_BYTES or (index := self._read(*place)) is None:
            raise Refused("is damaged")
        identity, self.generation, entries = marshal.loads(index)
        if identity == _identity():
            self._index = entries
            self.size = place[0]

    def paths(self) -> list[str]:
        return list(self._index)

    def entry(self, path: str) -> Entry | None:
        return Entry(*self._index[path]) if path in self._index else None

    def read(self, entry: Entry) -> bytes | None:
        """Return the content, or None if it is damaged or NFS has dropped the file since another job replaced it."""
        return self._read(entry.offset, entry.length, entry.checksum)

    def _read(self, offset: int, length: int, checksum: int) -> bytes | None:
        try:  # With a mapping, such a fault would be a signal.
            content = os.pread(self._descriptor, length, offset)
        except OSError:
            return None
        return content if content and zlib.crc32(content) == checksum else None


def write(file: BinaryIO, entries: Iterable[tuple[str, Signature, bool, bytes]]) -> None:
    """Write as many of the entries as fit."""
    index = {}
    offset = file.write(bytes(_HEADER.size))
    room = MOST_BYTES - 2**14  # The header and the identity need the rest.
    for path, signed, early, content in entries:
        entry = (signed, early, offset, len(content), zlib.crc32(content))
        if (room := room - len(content) - len(marshal.dumps((path, entry)))) < 0:
            break
        index[path] = entry
        offset += file.write(content)
    packed = marshal.dumps((_identity(), os.urandom(8).hex(), index))
    file.write(packed)
    file.seek(0)
    file.write(_HEADER.pack(_MAGIC, offset, len(packed), zlib.crc32(packed)))
