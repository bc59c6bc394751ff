"""A store is a private directory that says which computation it is for, and logs what has finished.

docs/reference/resume.md has the format. A field may be added to store.json; any other change needs a new format.
"""

import json
import os
import pickle
import re
import stat
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from daskslurm import text
from daskslurm.errors import DaskSlurmError, UsageError
from daskslurm.process.writer import write_all
from daskslurm.resume import lock
from daskslurm.rundir.store import check_format, damaged, write_whole

FORMAT = 1
MANIFEST, LOCK = "store.json", "lock"
_HEADER = struct.Struct("<QI")  # the length and the CRC-32 of the pickle that follows
_LOG = re.compile(r"finished-(\d+)\.log")


def cannot_write(path: Path, error: OSError) -> DaskSlurmError:
    fix = "free some space there or mend the path, and run again; what was stored is kept"
    return DaskSlurmError(f"cannot write {text.path(path)}: {error.strerror}", fix)


def check_private(path: Path, status: os.stat_result) -> None:
    """Refuse what another account can write, since loading a pickle runs code."""
    if status.st_uid != os.geteuid():
        raise DaskSlurmError(f"{text.path(path)} belongs to another account", "use a store of your own")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        fix = f"if nobody else has changed it, run `chmod -R go-w {text.path(path)}`"
        raise DaskSlurmError(f"other accounts can write {text.path(path)}, and so could run code as you", fix)


@contextmanager
def open_private(path: Path) -> Iterator[BinaryIO]:
    with open(path, "rb") as file:
        check_private(path, os.fstat(file.fileno()))
        yield file


def read_manifest(path: Path) -> dict[str, Any] | None:
    """Return the manifest, or None if there is no such file or it is another program's."""
    try:
        manifest = json.loads(path.read_bytes())
        if not str(manifest["daskslurm"]).startswith("resume."):
            return None
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return None
    try:
        check_format(path, manifest["format"], FORMAT)
        return {**manifest, "computation": dict(manifest["computation"])}
    except (ValueError, TypeError, KeyError):
        raise damaged(path) from None


def changes(manifest: Mapping[str, Any], computation: Mapping[str, str]) -> list[str]:
    """Return the names of the computation's parts that differ from the manifest's."""
    stored = manifest["computation"]
    return [name for name in {**computation, **stored} if stored.get(name) != computation.get(name)]


def changed_error(path: Path, changed: list[str]) -> DaskSlurmError:
    what = text.one_line(", ".join(text.few(changed, 4)))
    cause = f"{text.path(path)} holds the results of another computation; these have changed: {what}"
    return DaskSlurmError(cause, "use another store to start afresh, or pass allow_changes=True to keep those results")


class Store:
    def __init__(self, path: Path, kind: str, check_lock: Callable[[], None]) -> None:
        self.path, self._kind, self._check_lock = path, kind, check_lock
        self._log = path / "finished-1.log"  # The next entries go here.

    @classmethod
    @contextmanager
    def opened(cls, path: Path, kind: str) -> Iterator["Store"]:
        """Create the store or check that it is one, and hold its lock."""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                path.mkdir(0o700, exist_ok=True)
            _check_is_ours(path, kind)
            check_private(path, path.stat())
            with lock.locked(path / LOCK) as check_lock:
                yield cls(path, kind, check_lock)
        except OSError as error:
            if not error.errno:  # Dask's errors of connection have none.
                raise
            raise cannot_write(path, error) from None

    @property
    def manifest(self) -> dict[str, Any] | None:
        return read_manifest(self.path / MANIFEST)

    def claim(self, computation: Mapping[str, str], has_results: bool, allow_changes: bool) -> None:
        """Record what the store is for, or raise if it holds the results of something else."""
        manifest = self.manifest
        changed = changes(manifest, computation) if manifest else list(computation)
        if changed and has_results and not allow_changes:
            raise changed_error(self.path, changed)
        if changed:
            record = {"daskslurm": self._kind, "format": FORMAT, "computation": computation}
            write_whole(self.path / MANIFEST, json.dumps(record, indent=1), durable=True)

    def entries(self) -> Iterator[Any]:
        """Yield what has been logged, oldest first. A record that is cut short or damaged is left out."""
        numbers = sorted(int(match[1]) for match in map(_LOG.fullmatch, os.listdir(self.path)) if match)
        for number in numbers:
            with open_private(path := self.path / f"finished-{number}.log") as file:
                size, is_whole = os.fstat(file.fileno()).st_size, True
                while is_whole and file.tell() < size:
                    length, checksum = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
                    is_whole = 0 < length <= size - file.tell()
                    if is_whole and zlib.crc32(record := file.read(length)) == checksum:
                        yield from pickle.loads(record)
            # Nothing that followed a cut record could be found again.
            self._log = path if is_whole else self.path / f"finished-{number + 1}.log"

    def log(self, entries: Sequence[Any]) -> None:
        """Add the entries as one record. `entries` must have been read to its end."""
        self._check_lock()
        record = pickle.dumps(list(entries), protocol=5)
        descriptor = os.open(self._log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            write_all(descriptor, _HEADER.pack(len(record), zlib.crc32(record)) + record)
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def remove(self) -> None:
        """Remove the store's records. The manifest goes late, so that what is left is ours."""
        for name in [*filter(_LOG.fullmatch, os.listdir(self.path)), MANIFEST, LOCK]:
            (self.path / name).unlink(missing_ok=True)


def _check_is_ours(path: Path, kind: str) -> None:
    """A directory is ours if it has our manifest, or only what a run leaves that is killed before it writes one."""
    if manifest := read_manifest(path / MANIFEST):
        if manifest["daskslurm"] == kind:
            return
    elif path.is_dir() and all(name == LOCK or name.startswith(f".{MANIFEST}.") for name in os.listdir(path)):
        return
    raise UsageError(f"{text.path(path)} exists, and is no store of {kind}", "give another path; nothing was changed")
