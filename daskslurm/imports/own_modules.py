"""A process records which of the user's own modules it imports, and what their files held at that moment."""

import hashlib
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_INSTALLED = ("/site-packages/", "/dist-packages/", f"{os.path.dirname(os.__file__)}/")


def is_own(name: str, path: str) -> bool:
    """Return whether a module is the user's own, and not an installed one."""
    return name.partition(".")[0] != "daskslurm" and not any(place in path for place in _INSTALLED)


def digest(path: str) -> str:
    """Return a digest of the file's content, or nothing if it cannot be read. Opening it gets past NFS's cache."""
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""


class ImportRecorder:
    """Lets the other import finders find each module, and reports its name, path and digest."""

    def __init__(self, report: Callable[[str, str, str], None]) -> None:
        self._report = report
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        later = [one for one in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(one, "find_spec")]
        for finder in later:
            if spec := finder.find_spec(name, path, target):
                if spec.has_location and spec.origin and is_own(name, spec.origin):
                    self._report(name, spec.origin, digest(spec.origin))
                return spec
        return None
