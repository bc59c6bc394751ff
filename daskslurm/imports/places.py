"""The directories that packages are installed in are cached, where that can save time."""

import os
import sys
from pathlib import Path

from daskslurm import mounts

_SITES = {"site-packages", "dist-packages"}
_IMAGES = ("fuse.squashfuse", "fuse.fuse-overlayfs", "fuse.fuse2fs")


def is_installed(path: str) -> bool:
    """Return whether the path is an installed package's, and not a link to a directory of the user's."""
    real = Path(os.path.realpath(path))
    return bool(_SITES & set(real.parts)) or real.is_relative_to(os.path.realpath(_standard_library()))


def _standard_library() -> str:
    return os.path.dirname(os.__file__)


def is_shared(path: str) -> bool:
    filesystem = mounts.filesystem_of(Path(os.path.realpath(path)), mounts.table())
    return filesystem.startswith(mounts.NETWORK) and not filesystem.startswith(_IMAGES)


def roots(cache_directory: str) -> list[str]:
    """Return the directories to cache, each with a final slash. A local one is not cached on a slower, shared disk."""
    found = [path for path in sys.path if os.path.basename(path) in _SITES or path == _standard_library()]
    local_too = not is_shared(cache_directory)
    return [
        f"{path}/"
        for path in dict.fromkeys(found)
        if os.path.isabs(path) and os.path.isdir(path) and (is_shared(path) or (local_too and _keeps_times(path)))
    ]


def _keeps_times(path: str) -> bool:
    """Return False for an image, whose times are whole seconds that its maker chose and tell no two builds apart."""
    return bool(os.stat(path).st_ctime_ns % 10**9)
