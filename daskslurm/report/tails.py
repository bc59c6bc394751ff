"""Take the end of a log, for a failure report."""

from pathlib import Path

from daskslurm.rundir import log_format

MOST_BYTES = 16384
_LINES = 8


def of_bytes(content: bytes) -> tuple[str, ...]:
    """Return the last lines that are not at level INFO, or else just the last lines."""
    lines = log_format.unmarked(content.decode(errors="replace")).splitlines()
    lines = [line[:200] for line in lines if line.strip(" ^~")]
    return tuple([line for line in lines if " - INFO - " not in line][-_LINES:] or lines[-3:])


def of_file(path: Path) -> tuple[str, ...]:
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - MOST_BYTES))
            return of_bytes(file.read())
    except OSError:
        return ()
