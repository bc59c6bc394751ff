"""This program adds a journal's paths to the cache. On SIGTERM it writes what it has."""

import errno
import marshal
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from importlib.util import cache_from_source
from pathlib import Path
from types import CodeType

from daskslurm import text
from daskslurm.imports import check, file, hook, places, pruning

# A change within one tick of the file system's clock would leave the same signature.
SETTLED_AFTER = 2.0
_LEAST_FREE = 2**30  # The job's own results need the disk more.


def read_journal(path: str) -> dict[str, bool]:
    """Return each path of the journal, and whether a fork server has used it."""
    noted: dict[str, bool] = {}
    for record in Path(path).read_bytes().split(b"\0")[:-1]:
        noted_path = os.fsdecode(record[1:])
        noted[noted_path] = noted.get(noted_path, False) or record[:1] == hook.EARLY
    return noted


def _code(path: str) -> CodeType | None:
    """Return a module's code. Python may accept an outdated .pyc by size and seconds, which must not be cached."""
    loader = SourceFileLoader("module", path)
    source = os.stat(path)
    # uv and conda make hard links, and each new one moves the change time.
    changed = source.st_mtime_ns if source.st_nlink > 1 else source.st_ctime_ns
    with suppress(OSError):
        if os.stat(cache_from_source(path)).st_ctime_ns >= changed:
            return loader.get_code("module")
    return loader.source_to_code(loader.get_data(path), path)


def _content(path: str) -> bytes:
    if path.endswith("/"):
        with os.scandir(path) as entries:
            return marshal.dumps({entry.name: entry.is_file(follow_symlinks=False) for entry in entries})
    if path.endswith(".py"):
        return marshal.dumps(_code(path))
    return Path(path).read_bytes()


class CacheWriter:
    def __init__(self, path: str, noted: dict[str, bool]) -> None:
        self.interrupted = self._changed = False
        self._path = path
        self._old = file.Cache(path)
        self._noted = noted

    def _needs_update(self, path: str) -> bool:
        if not (entry := self._old.entry(path)):
            return os.path.exists(path) and places.is_installed(path)
        return self._noted[path] > entry.early or entry.signature != file.signature(path) or not self._old.read(entry)

    def _is_early(self, path: str) -> bool:
        return self._noted.get(path, False) or bool((entry := self._old.entry(path)) and entry.early)

    def _read_entry(self, path: str) -> tuple[file.Signature, bytes] | None:
        signature = None if self.interrupted else file.signature(path)
        if not signature or time.time() - signature[3] / 10**9 < SETTLED_AFTER or not places.is_installed(path):
            return None
        # The process that imports it meets the error again.
        with suppress(OSError, SyntaxError, ValueError, EOFError, ImportError):
            if (content := _content(path)) and file.signature(path) == signature:
                return signature, content
        return None

    def _entries(self) -> Iterator[tuple[str, file.Signature, bool, bytes]]:
        """Yield what fork servers use first, in their order. What no job has missed for longest comes last."""
        old = self._old
        # A stale entry is never used, so those that nobody has asked for are only sought when room is short.
        stale = check.stale(old, old.paths() if old.size > file.MOST_BYTES / 2 else list(self._noted))
        for path in sorted(dict.fromkeys([*self._noted, *old.paths()]), key=lambda one: not self._is_early(one)):
            entry = old.entry(path)
            if entry and path not in stale and (content := old.read(entry)):
                self._changed |= self._is_early(path) != entry.early
                yield path, entry.signature, self._is_early(path), content
                continue
            fresh = self._read_entry(path) if path in self._noted else None
            self._changed |= bool(entry or fresh)
            if fresh:
                yield path, fresh[0], self._is_early(path), fresh[1]

    def write(self) -> None:
        """Write a whole new file, and rename it. If two jobs race, the later one's file stays."""
        if not any(map(self._needs_update, self._noted)):
            return
        directory = os.path.dirname(self._path)
        with suppress(FileExistsError):
            os.mkdir(directory, 0o700)
        file.require_private(os.stat(directory))
        if shutil.disk_usage(directory).free < _LEAST_FREE:
            raise OSError(errno.ENOSPC, "less than 1 GiB is free there")
        descriptor, draft = tempfile.mkstemp(pruning.DRAFT, f"{file.name()}.", directory)
        try:
            with open(descriptor, "wb", buffering=2**20) as stream:
                file.require_private(os.fstat(descriptor))
                file.write(stream, self._entries())
            if self._changed:
                os.replace(draft, self._path)
        finally:
            Path(draft).unlink(missing_ok=True)
        pruning.prune(self._path)


def main() -> None:
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # Some sites send these to every process of a job.
        signal.signal(number, signal.SIG_IGN)
    path, journal = sys.argv[1:]
    try:
        writer = CacheWriter(path, read_journal(journal))
        signal.signal(signal.SIGTERM, lambda *_: setattr(writer, "interrupted", True))
        writer.write()
        return
    except OSError as error:
        problem, fix = f"cannot be written: {error.strerror}", "correct that"
    except file.Refused as error:
        problem, fix = str(error), "make it yours alone, with mode 700"
    place = text.path(os.path.dirname(path))
    sys.exit(f"daskslurm: warning: the import cache in {place} {problem}; {fix}, or pass --import-cache off")


if __name__ == "__main__":
    main()
