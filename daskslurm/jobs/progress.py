"""How a `Cluster` shows its wait: as one line that changes in a notebook, and as lines on a terminal."""

import sys
from typing import Any


class ProgressLine:
    def __init__(self, quiet: bool) -> None:
        self._last = ""
        self._on_terminal = not quiet and bool(sys.stderr and sys.stderr.isatty())
        self._display: Any = None
        ipython = sys.modules.get("IPython")
        if not quiet and ipython and hasattr(ipython.get_ipython(), "kernel"):
            # Made here, in the cell's own thread. Updates find it by its id.
            self._display = ipython.display.display({"text/plain": ""}, raw=True, display_id=True)

    def show(self, line: str) -> None:
        if line == self._last:
            return
        self._last = line
        if self._display:
            self._display.update({"text/plain": line}, raw=True)
        elif self._on_terminal:
            print(f"daskslurm: {line}", file=sys.stderr, flush=True)
