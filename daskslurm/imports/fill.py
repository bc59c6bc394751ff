"""The program that adds a journal's paths to the cache. On SIGTERM it writes what it has."""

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
from pathlib import Path

from daskslurm import text
from daskslurm.imports import check, file, hook, places, pruning

# A change within one tick of the file system's clock would leave the same signature.
SETTLED_AFTER = 2.0
_LEAST_FREE = 2**30  # the job's own results come first


def read_journal(path: str) -> dict[str, bool]:
    """Each path, and whether a fork server has used it."""
    noted: dict[str, bool] = {}
    for record in Path(path).read_bytes().split(b"\0")[:-1]:
        noted_path = os.fsdecode(record[1:])
        noted[noted_path] = noted.get(noted_path, False) or record[:1] == hook.EARLY
    return noted


def _content(path: str) -> bytes:
    if path.endswith("/"):
        with os.scandir(path) as entries:
            return marshal.dumps({entry.name: entry.is_file(follow_symlinks=False) for entry in entries})
    if path.endswith(".py"):
        return marshal.dumps(SourceFileLoader("module", path).get_code("module"))
    return Path(path).read_bytes()


class Filling:
    def __init__(self, path: str, noted: dict[str, bool]) -> None:
        self.hurried = False
        self._path, self._old = path, file.Cache(path)
        self._noted = {one: early for one, early in noted.items() if self._is_news(one, early)}

    def _is_news(self, path: str, early: bool) -> bool:
        if not (entry := self._old.entry(path)):
            return places.is_installed(path)
        return early > entry.early or entry.signature != file.signature(path) or not self._old.read(entry)

    def _is_early(self, path: str) -> bool:
        return self._noted.get(path, False) or bool((entry := self._old.entry(path)) and entry.early)

    def _learn(self, path: str) -> tuple[file.Signature, bytes] | None:
        signature = None if self.hurried else file.signature(path)
        if not signature or time.time() - signature[3] / 10**9 < SETTLED_AFTER or not places.is_installed(path):
            return None
        with suppress(OSError, SyntaxError, ValueError, EOFError, ImportError):  # whoever imports it meets that again
            if (content := _content(path)) and file.signature(path) == signature:
                return signature, content
        return None

    def _entries(self) -> Iterator[tuple[str, file.Signature, bool, bytes]]:
        """What fork servers use comes first, in their order. What no job has missed for longest is last to fit."""
        old, stale = self._old, check.stale(self._old, self._old.paths())
        for path in sorted(dict.fromkeys([*self._noted, *old.paths()]), key=lambda one: not self._is_early(one)):
            entry = old.entry(path)
            if entry and path not in stale and (content := old.read(entry)):
                yield path, entry.signature, self._is_early(path), content
            elif path in self._noted and (learned := self._learn(path)):
                yield path, learned[0], self._is_early(path), learned[1]

    def write(self) -> None:
        """Whole, and then renamed. Of two jobs that race, the later one's file stands."""
        if not self._noted:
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
                index = file.write(stream, self._entries())
            if any(path in index or self._old.entry(path) for path in self._noted):
                os.replace(draft, self._path)
        finally:
            Path(draft).unlink(missing_ok=True)
        pruning.prune(self._path)


def main() -> None:
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # some sites send these to every process of a job
        signal.signal(number, signal.SIG_IGN)
    path, journal = sys.argv[1:]
    try:
        filling = Filling(path, read_journal(journal))
        signal.signal(signal.SIGTERM, lambda *_: setattr(filling, "hurried", True))
        filling.write()
        return
    except OSError as error:
        problem, fix = f"cannot be written: {error.strerror}", "mend that"
    except file.Refused as error:
        problem, fix = str(error), "make it yours alone, with mode 700"
    place = text.path(os.path.dirname(path))
    sys.exit(f"daskslurm: warning: the import cache in {place} {problem}; {fix}, or pass --import-cache off")


if __name__ == "__main__":
    main()
