"""Python's own finder and loader read from the cache. What the cache lacks is noted in a journal."""

import json
import marshal
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib import machinery
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from types import CodeType, ModuleType
from typing import Any
from zipimport import zipimporter

from daskslurm.imports import file

# It holds the cache's file, the journal and the roots. daskslurm.pth calls `inherit` in any Python that has it.
VARIABLE = "DASKSLURM_IMPORTS"
EARLY, LATE = b"+", b"-"
_LOADERS: tuple[tuple[Any, list[str]], ...] = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)
_SUFFIXES = [(suffix, loader) for loader, suffixes in _LOADERS for suffix in suffixes]

current: "Hook | None" = None


class Hook:
    def __init__(self, path: str, journal: str, roots: Sequence[str]) -> None:
        self.path = path
        self.roots = tuple(roots)
        self.cache = file.Cache(path)
        self.journal = journal
        self._noted: set[bytes] = set()
        self._starting = False
        self._checked: tuple[str, ...] = ()

    def __call__(self, directory: str) -> FileFinder:
        """Return a finder for a cached directory, as each of `sys.path_hooks` does."""
        inside = f"{directory}/"
        if not inside.startswith(self.roots) or not (self._checked_entry(inside) or os.path.isdir(directory)):
            raise ImportError("not a directory that is cached")
        return Finder(directory, *_LOADERS)

    def pass_on(self) -> None:
        """Have the processes that this one starts use the cache too."""
        os.environ[VARIABLE] = json.dumps([self.path, self.journal, self.roots])

    def fingerprint(self, root: str) -> str:
        """Return text that is equal on two nodes only if they have the same cache and see the directory unchanged."""
        from daskslurm import mounts

        if mounts.any_below(os.path.realpath(root), mounts.table()):  # The mount may exist on this node alone.
            return os.urandom(8).hex()
        return f"{self.cache.generation} {file.signature(root)}"

    @contextmanager
    def starting(self, fingerprints: Mapping[str, str]) -> Iterator[None]:
        """Wrap a fork server's imports, which look at no file under the roots that the first node has just checked."""
        self._checked = tuple(
            root for root in self.roots if root in fingerprints and fingerprints[root] == self.fingerprint(root)
        )
        self._starting = True
        try:
            yield
        finally:
            self._starting = False
            self._checked = ()

    def forget_check(self) -> None:
        self._checked = ()

    def _checked_entry(self, path: str) -> file.Entry | None:
        entry = self.cache.entry(path) if path.startswith(self._checked) else None
        return entry if entry and entry.early else None

    def fresh_entry(self, path: str) -> file.Entry | None:
        if entry := self._checked_entry(path):
            return entry
        if (entry := self.cache.entry(path)) and entry.signature != file.signature(path):
            entry = None
        if not entry or (self._starting and not entry.early):
            self.note(path, self._starting)
        return entry

    def content(self, path: str) -> bytes | None:
        if (entry := self.fresh_entry(path)) and (content := self.cache.read(entry)):
            return content
        self.note(path, self._starting)
        return None

    def listing(self, directory: str) -> dict[str, bool] | None:
        """Return each name and whether it is a plain file, or None if the directory has to be read."""
        path = f"{directory}/"
        if not self._starting or not path.startswith(self.roots):
            return None
        if self._checked_entry(path):
            return marshal.loads(content) if (content := self.content(path)) else None
        if not self.cache.entry(path):
            self.note(path, early=True)
        return None

    def note(self, path: str, early: bool) -> None:
        if (record := (EARLY if early else LATE) + os.fsencode(path) + b"\0") not in self._noted:
            self._noted.add(record)
            self._append(record)

    def keep_journal(self, path: str) -> None:
        """Start a journal, with what has been noted so far."""
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
        self.journal = path
        self._append(b"".join(self._noted.copy()))

    def _append(self, records: bytes) -> None:
        if self.journal:  # It is opened each time, since programs close descriptors that they do not know.
            with suppress(OSError, file.Refused):
                descriptor = file.open_private(self.journal, os.O_WRONLY | os.O_APPEND)
                try:
                    os.write(descriptor, records)
                finally:
                    os.close(descriptor)


class Finder(FileFinder):
    def find_spec(self, fullname: str, target: ModuleType | None = None) -> ModuleSpec | None:
        assert current
        try:
            spec = self._from_listings(current, fullname)
        except LookupError:
            spec = super().find_spec(fullname, target)
            for directory in (spec and spec.submodule_search_locations) or ():
                current.listing(directory)  # This notes it in the journal.
        # Any other module gets a loader that is untouched, so that a traceback through it shows no frame of ours.
        if spec and type(loader := spec.loader) is SourceFileLoader and current.fresh_entry(loader.path):
            vars(loader)["get_code"] = partial(_get_code_once, loader)
        return spec

    def invalidate_caches(self) -> None:
        assert current
        current.forget_check()
        super().invalidate_caches()

    def _from_listings(self, hook: Hook, fullname: str) -> ModuleSpec | None:
        """Find a module in the cached listings, and raise LookupError if they leave any doubt."""
        if (names := hook.listing(self.path)) is None:
            raise LookupError
        directory = self.path
        stem = fullname.rpartition(".")[2]
        package = None
        if stem in names:
            directory = f"{directory}/{stem}"
            names, stem, package = hook.listing(directory) or {}, "__init__", [directory]
        for suffix, loader in _SUFFIXES:
            if stem + suffix in names:
                if not names[stem + suffix]:
                    raise LookupError
                path = f"{directory}/{stem}{suffix}"
                return spec_from_file_location(
                    fullname, path, loader=loader(fullname, path), submodule_search_locations=package
                )
        if package:
            raise LookupError
        return None


def _get_code_once(loader: SourceFileLoader, fullname: str) -> CodeType | None:
    """Return the cached code. The loader is Python's own from then on, also to pickle and inspect."""
    vars(loader).pop("get_code", None)
    content = current.content(loader.path) if current and fullname == loader.name else None
    return marshal.loads(content) if content else loader.get_code(fullname)


def install(path: str, journal: str, roots: Sequence[str]) -> Hook:
    global current
    if current:
        sys.path_hooks.remove(current)
    current = Hook(path, journal, roots)
    # The hook goes behind those of other packages, and ahead of Python's two, which both look at the path.
    sys.path_hooks.insert(sys.path_hooks.index(zipimporter) if zipimporter in sys.path_hooks else 0, current)
    for directory, finder in list(sys.path_importer_cache.items()):
        if type(finder) is FileFinder and f"{directory}/".startswith(current.roots):
            del sys.path_importer_cache[directory]
    return current


def begin(directory: str) -> Hook:
    """Install the hook in an agent."""
    from daskslurm.imports import places

    return install(os.path.join(directory, file.name()), "", places.roots(directory))


def _script_shadows(modules: set[str]) -> bool:
    script = sys.argv[0]
    with suppress(OSError):
        names = os.listdir("." if script in ("", "-", "-c", "-m") else os.path.dirname(os.path.realpath(script)))
        return not modules.isdisjoint(name.removesuffix(".py") for name in names)
    return False


def inherit(loaded_before: set[str]) -> None:
    """Install the parent's hook, except in another environment or where our imports would hide a user's module."""
    ours = sys.modules.keys() - loaded_before
    if not sys.flags.safe_path and _script_shadows(ours - {"daskslurm"}):
        for name in ours:
            del sys.modules[name]
        os.environ.pop(VARIABLE, None)  # multiprocessing's children could not tell where the script is.
        return
    with suppress(ValueError, TypeError):  # Another release may have set the variable.
        path, journal, roots = json.loads(os.environ[VARIABLE])
        if not current and os.path.basename(path) == file.name():
            install(path, journal, roots)
