"""Our lines in the job log, which is standard error."""

import math
from contextlib import suppress

from daskslurm.process.writer import STALL_DEADLINE, Writer, write_all

writer = Writer()


def _write_now(data: bytes) -> None:
    with suppress(OSError):  # a full disk or a closed terminal must not stop a clean-up
        write_all(2, data)


def write_bytes(data: bytes) -> None:
    writer.put(lambda: _write_now(data), len(data))


def write(*lines: str) -> None:
    """In one write, so that nodes' lines do not mix."""
    write_bytes("".join(f"{line}\n" for line in lines).encode(errors="replace"))


def say(*lines: str) -> None:
    write(*(line if line.startswith(" ") else f"daskslurm: {line}" for line in lines))


def wait_for_room() -> None:
    """The command's own output is never dropped: it waits, as it would without us."""
    writer.wait_for_room(math.inf)


def flush() -> None:
    writer.flush(STALL_DEADLINE)
