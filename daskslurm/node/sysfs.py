"""Read the kernel's one-value files, any of which may be absent or unreadable."""

import os
from pathlib import Path


def read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def number(path: Path) -> int | None:
    content = read(path)
    return int(content) if content.isdecimal() else None


def names(directory: Path) -> list[str]:
    try:
        return sorted(os.listdir(directory))
    except OSError:
        return []
