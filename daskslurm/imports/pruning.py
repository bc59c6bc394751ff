"""Pruning removes the caches of environments that are no longer used, and drafts that were left behind."""

import os
import re
import time
from contextlib import suppress

DRAFT = ".draft"
MOST_BYTES = 256 * 2**20  # bytes, for all environments together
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
        path = os.path.join(directory, name)
        age = time.time() - found[name].st_mtime
        is_draft = name.endswith(DRAFT)
        total += 0 if is_draft else found[name].st_size
        with suppress(OSError):
            if name == own:
                if age > _DAY:
                    os.utime(path, follow_symlinks=False)
            elif age > (_LONGEST_WRITE if is_draft else _KEEP) or (total > MOST_BYTES and not is_draft):
                os.unlink(path)
