"""Find out which kind of file system a path is on."""

import re
from pathlib import Path

NETWORK = (
    *("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "panfs", "wekafs", "dvs", "9p", "fuse."),
    *("afs", "auristorfs", "virtiofs"),
)


def table() -> str:
    try:
        return Path("/proc/self/mounts").read_text(errors="replace")
    except OSError:
        return ""


def filesystem_of(path: Path, mounts: str) -> str:
    """Return the file system's type. For an overlay, return that of its upper directory, if that is visible."""
    filesystem, options = _mount_of(path, mounts)
    if filesystem == "overlay" and (upper := re.search(r"\bupperdir=([^,]+)", options)):
        return _mount_of(Path(upper[1]), mounts)[0]
    return filesystem


def any_below(directory: str, mounts: str) -> bool:
    return any(
        line.split()[1].replace("\\040", " ").startswith(f"{directory}/") for line in mounts.splitlines() if line
    )


def _mount_of(path: Path, mounts: str) -> tuple[str, str]:
    found, depth = ("", ""), 0
    for line in mounts.splitlines():
        _, point, kind, options, *_ = line.split()
        mount = Path(point.replace("\\040", " "))
        if path.is_relative_to(mount) and len(mount.parts) >= depth:
            found, depth = (kind, options), len(mount.parts)
    return found
