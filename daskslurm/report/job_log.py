"""Write our lines to the job log, which is standard error."""

import math
from contextlib import suppress

from daskslurm.process.writer import STALL_TIMEOUT, Writer, write_all

writer = Writer()


def _write_now(data: bytes) -> None:
    with suppress(OSError):  # A full disk or a closed terminal must not stop a clean-up.
        write_all(2, data)


def write_bytes(data: bytes) -> None:
    writer.put(lambda: _write_now(data), len(data))


def write(*lines: str) -> None:
    """Write the lines in one call, so that they do not mix with other nodes' lines."""
    write_bytes("".join(f"{line}\n" for line in lines).encode(errors="replace"))


def say(*lines: str) -> None:
    write(*(line if line.startswith(" ") else f"daskslurm: {line}" for line in lines))


def wait_for_room() -> None:
    """Block until the log's buffer has room. The command's own output waits, and is never dropped."""
    writer.wait_for_room(math.inf)


def flush() -> None:
    writer.flush(STALL_TIMEOUT)
