"""Format a node's log. Dask's lines and ours are `TIME - NAME - LEVEL - text`, and tasks' `TIME - printed - text`."""

import re
import time

LEVELS = ("debug", "info", "warning", "error", "critical")
STAMP = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3}"
PRINTED = re.compile(rf"^{STAMP} - printed - ", re.MULTILINE)
LOGGED = re.compile(rf"{STAMP} - \S+ - ({'|'.join(LEVELS).upper()}) - ")


def _stamp() -> str:
    now = time.time()
    return f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(now))},{int(now % 1 * 1000):03}"


def line(message: str) -> bytes:
    return f"{_stamp()} - daskslurm - INFO - {message}\n".encode(errors="replace")


def printed_mark() -> bytes:
    return f"{_stamp()} - printed - ".encode()


def unmarked(content: str) -> str:
    return PRINTED.sub("", content)
