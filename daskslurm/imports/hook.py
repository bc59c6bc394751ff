"""Python's own finder and loader, fed from the cache. What the cache lacks is noted in a journal."""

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

# The cache's file, the journal and the roots. daskslurm.pth calls `inherit` in any Python that has this variable.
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
        self.path, self.roots, self.cache = path, tuple(roots), file.Cache(path)
        self.journal = journal
        self._noted: set[bytes] = set()
        self._starting = False
        self._checked: tuple[str, ...] = ()

    def __call__(self, directory: str) -> FileFinder:
        """As one of `sys.path_hooks`."""
        inside = f"{directory}/"
        if not inside.startswith(self.roots) or not (self._checked_entry(inside) or os.path.isdir(directory)):
            raise ImportError("not a directory that is cached")
        return Finder(directory, *_LOADERS)

    def pass_on(self) -> None:
        """To the processes that this one starts."""
        os.environ[VARIABLE] = json.dumps([self.path, self.journal, self.roots])

    def seal(self, root: str) -> str:
        """The same on two nodes only if they have the same cache, and see the same directory unchanged."""
        from daskslurm import mounts

        if mounts.any_below(os.path.realpath(root), mounts.table()):  # perhaps on this node alone
            return os.urandom(8).hex()
        return f"{self.cache.generation} {file.signature(root)}"

    @contextmanager
    def starting(self, seals: Mapping[str, str]) -> Iterator[None]:
        """While a fork server imports. Under the roots that the first node has just checked, it looks at no file."""
        self._checked = tuple(root for root in self.roots if root in seals and seals[root] == self.seal(root))
        self._starting = True
        try:
            yield
        finally:
            self._starting, self._checked = False, ()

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
        """Each name, and whether it is a plain file. None where the directory has to be looked at."""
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
        """It begins with what has been noted so far."""
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
        self.journal = path
        self._append(b"".join(self._noted.copy()))

    def _append(self, records: bytes) -> None:
        if self.journal:  # opened each time, since programs close descriptors that they do not know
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
                current.listing(directory)  # so that it is noted
        # Any other module gets a loader that is untouched, so that a traceback through it shows no frame of ours.
        if spec and type(loader := spec.loader) is SourceFileLoader and current.fresh_entry(loader.path):
            vars(loader)["get_code"] = partial(_get_code_once, loader)
        return spec

    def invalidate_caches(self) -> None:
        assert current
        current.forget_check()
        super().invalidate_caches()

    def _from_listings(self, hook: Hook, fullname: str) -> ModuleSpec | None:
        """Raises LookupError where they leave any doubt."""
        if (names := hook.listing(self.path)) is None:
            raise LookupError
        directory, stem, package = self.path, fullname.rpartition(".")[2], None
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
    """The loader is Python's own from then on, also to pickle and inspect."""
    vars(loader).pop("get_code", None)
    content = current.content(loader.path) if current and fullname == loader.name else None
    return marshal.loads(content) if content else loader.get_code(fullname)


def install(path: str, journal: str, roots: Sequence[str]) -> Hook:
    global current
    if current:
        sys.path_hooks.remove(current)
    current = Hook(path, journal, roots)
    # Behind those of other packages, and ahead of Python's two, which both look at the path.
    sys.path_hooks.insert(sys.path_hooks.index(zipimporter) if zipimporter in sys.path_hooks else 0, current)
    for directory, finder in list(sys.path_importer_cache.items()):
        if type(finder) is FileFinder and f"{directory}/".startswith(current.roots):
            del sys.path_importer_cache[directory]
    return current


def begin(directory: str) -> Hook:
    """In an agent."""
    from daskslurm.imports import places

    return install(os.path.join(directory, file.name()), "", places.roots(directory))


def _script_has_namesake(modules: set[str]) -> bool:
    script = sys.argv[0]
    with suppress(OSError):
        names = os.listdir("." if script in ("", "-", "-c", "-m") else os.path.dirname(os.path.realpath(script)))
        return not modules.isdisjoint(name.removesuffix(".py") for name in names)
    return False


def inherit(loaded_before: set[str]) -> None:
    """Not in a Python of another environment, nor where a module that we have loaded would hide one of the user's."""
    ours = sys.modules.keys() - loaded_before
    if not sys.flags.safe_path and _script_has_namesake(ours - {"daskslurm"}):
        for name in ours:
            del sys.modules[name]
        os.environ.pop(VARIABLE, None)  # multiprocessing's children could not tell where the script is
        return
    with suppress(ValueError, TypeError):  # the variable of another release
        path, journal, roots = json.loads(os.environ[VARIABLE])
        if not current and os.path.basename(path) == file.name():
            install(path, journal, roots)
