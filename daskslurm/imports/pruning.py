"""Removes the caches of environments that are no longer used, and drafts that were left behind."""

import os
import re
import time
from contextlib import suppress

DRAFT = ".draft"
MOST_BYTES = 256 * 2**20  # of all environments together
_DAY = 86400
_KEEP = 30 * _DAY
_OURS = re.compile(r"[0-9a-f]{8}\.cache(\.\w+\.draft)?")
_LONGEST_WRITE = 3600


def prune(in_use: str) -> None:
    directory, own = os.path.split(in_use)
    found = {}
    with suppress(OSError):
        for name in filter(_OURS.fullmatch, os.listdir(directory)):
            with suppress(OSError):
                found[name] = os.lstat(os.path.join(directory, name))
    total = 0
    for name in sorted(found, key=lambda name: (name != own, -found[name].st_mtime)):
        path, age = os.path.join(directory, name), time.time() - found[name].st_mtime
        total += 0 if name.endswith(DRAFT) else found[name].st_size
        with suppress(OSError):
            if name == own:
                if age > _DAY:
                    os.utime(path, follow_symlinks=False)
            elif age > _LONGEST_WRITE if name.endswith(DRAFT) else age > _KEEP or total > MOST_BYTES:
                os.unlink(path)
