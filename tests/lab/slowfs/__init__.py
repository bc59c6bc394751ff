"""Directories of the lab's nodes made as slow as a shared file system. It is a model: its delays are chosen."""

import os
import shutil
import struct
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

ROUND_TRIP, SERVICE = 500, 200  # microseconds


def obstacle():
    found = shutil.which("pkg-config") and not subprocess.run(["pkg-config", "fuse3"], timeout=20).returncode
    return None if found and os.access("/dev/fuse", os.W_OK) else "needs /dev/fuse, libfuse3-dev and pkg-config"


def _program(lab):
    if not (program := lab.directory / "slowfs").exists():
        flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "fuse3"], text=True, timeout=20).split()
        subprocess.run(
            ["gcc", "-O2", "-o", program, Path(__file__).parent / "slowfs.c", *flags], check=True, timeout=120
        )
    return program


@contextmanager
def mounted(lab, nodes, directories, round_trip=ROUND_TRIP, service=SERVICE):
    """With cold caches. Gives a function that returns each node's metadata requests, and its reads and writes."""
    server = lab.directory / "slowfs-server"
    counts = [Path(f"{server}.{node.name}") for node in nodes]
    with ExitStack() as stack:
        for node, file in zip(nodes, counts, strict=True):
            file.unlink(missing_ok=True)
            for directory in directories:
                node.root(_program(lab), directory, server, round_trip, service)
                stack.callback(node.root, "umount", "--lazy", directory)
        yield lambda: [struct.unpack("2q", file.read_bytes()) for file in counts]
