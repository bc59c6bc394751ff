"""Progress in a user's process: one line that changes in a notebook, and lines on a terminal."""

import sys
from typing import Any


class ProgressLine:
    def __init__(self, quiet: bool = False, in_place: bool = False) -> None:
        """With `in_place`, each line on a terminal replaces the one before, until `close`."""
        self._in_place = in_place
        self._last = ""
        self._on_terminal = not quiet and bool(sys.stderr and sys.stderr.isatty())
        self._display: Any = None
        ipython = sys.modules.get("IPython")
        if not quiet and ipython and hasattr(ipython.get_ipython(), "kernel"):
            # It is made here, in the cell's own thread, and updates find it by its id.
            self._display = ipython.display.display({"text/plain": ""}, raw=True, display_id=True)

    def show(self, line: str) -> None:
        if line == self._last:
            return
        self._last = line
        if self._display:
            self._display.update({"text/plain": line}, raw=True)
        elif self._on_terminal and self._in_place:
            print(f"\rdaskslurm: {line}\x1b[K", end="", file=sys.stderr, flush=True)
        elif self._on_terminal:
            print(f"daskslurm: {line}", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._on_terminal and self._in_place and self._last and not self._display:
            print(file=sys.stderr)
