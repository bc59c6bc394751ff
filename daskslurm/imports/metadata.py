"""A search for entry points opens a file in every installed package. A fork server reads those from the cache."""

import importlib
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from daskslurm.imports.hook import Hook

# Before Python 3.12, Dask uses the backport.
_LIBRARIES = ["importlib.metadata"] if sys.version_info >= (3, 12) else ["importlib.metadata", "importlib_metadata"]


def _reader(hook: Hook, usual: Callable[[Any, str], str | None]) -> Callable[[Any, str], str | None]:
    def read_text(distribution: Any, filename: str) -> str | None:
        directory = str(getattr(distribution, "_path", ""))
        if filename not in ("entry_points.txt", "METADATA") or not directory.startswith(hook.roots):
            return usual(distribution, filename)
        if (names := hook.listing(directory)) is not None and filename not in names:
            return None
        path = f"{directory}/{filename}"
        if (names or os.path.isfile(path)) and (content := hook.content(path)):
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
