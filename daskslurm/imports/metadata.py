"""A search for entry points opens a file in every installed package. A fork server reads those from the cache."""

import importlib
import io
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from daskslurm.imports.hook import Hook

# Before Python 3.12, Dask uses the backport.
_LIBRARIES = ("importlib.metadata", *["importlib_metadata"] * (sys.version_info < (3, 12)))


def _reader(hook: Hook, usual: Callable[[Any, str], str | None]) -> Callable[[Any, str], str | None]:
    def read_text(distribution: Any, filename: str) -> str | None:
        directory = str(getattr(distribution, "_path", ""))
        if filename in ("entry_points.txt", "METADATA") and directory.startswith(hook.roots):
            if filename not in (hook.listing(directory) or [filename]):
                return None
            if content := hook.content(f"{directory}/{filename}"):
                return io.TextIOWrapper(io.BytesIO(content), "utf-8").read()
        return usual(distribution, filename)

    return read_text


@contextmanager
def from_cache(hook: Hook) -> Iterator[None]:
    with ExitStack() as undoing:
        for library in _LIBRARIES:
            with suppress(ImportError):
                kind = importlib.import_module(library).PathDistribution
                undoing.callback(setattr, kind, "read_text", kind.read_text)
                kind.read_text = _reader(hook, kind.read_text)
        yield
