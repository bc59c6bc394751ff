"""Our lines in the job log, and a node's own log."""

import os
import time
from contextlib import suppress
from pathlib import Path

_TAIL_LINES, _TAIL_BYTES = 8, 16384


def write(*lines: str) -> None:
    # One write, so that nodes' lines do not mix. A full disk or a closed terminal must not stop a clean-up.
    with suppress(OSError):
        os.write(2, "".join(f"{line}\n" for line in lines).encode(errors="replace"))


def say(*lines: str) -> None:
    write(*(line if line.startswith(" ") else f"daskslurm: {line}" for line in lines))


class NodeLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self.lost_lines = False

    def note(self, message: str) -> None:
        """In the format of Dask's lines beside it."""
        now = time.time()
        stamp = f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(now))},{int(now % 1 * 1000):03}"
        try:
            os.write(self.descriptor, f"{stamp} - daskslurm - INFO - {message}\n".encode(errors="replace"))
        except OSError:
            self.lost_lines = True


def tail(path: Path) -> tuple[str, ...]:
    """The last lines that say more than routine progress, or else just the last lines."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
            lines = [line[:200] for line in file.read().decode(errors="replace").splitlines() if line.strip(" ^~")]
    except OSError:
        return ()
    return tuple([line for line in lines if " - INFO - " not in line][-_TAIL_LINES:] or lines[-3:])
