"""The head starts the command's Python ahead of the cluster, where `imports/early.py` holds it before its script."""

import json
import os
import shutil
import signal
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from daskslurm.imports import early
from daskslurm.process.background import in_thread
from daskslurm.process.child import Child
from daskslurm.rundir.paths import ENDING_VARIABLE


class EarlyCommand:
    def __init__(self, child: Child, pipe: int, environ: Mapping[str, str]) -> None:
        self.child, self._pipe, self._environ = child, pipe, environ

    @classmethod
    async def start(cls, argv: Sequence[str], environ: dict[str, str], statements: str) -> Self | None:
        if not await in_thread(lambda: _would_wait(argv, environ)):
            return None
        reader, writer = os.pipe()
        variable = {early.VARIABLE: json.dumps([reader, statements])}
        try:
            return cls(await Child.start(argv, env=environ | variable, pass_fds=[reader]), writer, environ)
        finally:
            os.close(reader)

    def can_serve(self, environ: Mapping[str, str]) -> bool:
        """Return whether it lives, and has this environment. The ending flag's path is known only on release."""
        is_same = {**self._environ, ENDING_VARIABLE: environ[ENDING_VARIABLE]} == environ
        return is_same and not self.child.exited.done()

    def release(self, environ: Mapping[str, str]) -> None:
        with suppress(BrokenPipeError), open(self._pipe, "w") as pipe:
            json.dump({ENDING_VARIABLE: environ[ENDING_VARIABLE]}, pipe)

    def discard(self) -> None:
        self.child.signal(signal.SIGKILL)
        os.close(self._pipe)


def _would_wait(argv: Sequence[str], environ: Mapping[str, str]) -> bool:
    """Return whether the command is this environment's Python with a script, and so runs our daskslurm.pth."""
    python = shutil.which(argv[0], path=environ.get("PATH"))
    script = next((word for word in argv[1:] if word != "-u"), "-")
    if not python or script.startswith("-") or not script.endswith(".py"):
        return False
    if any(environ.get(name) != os.environ.get(name) for name in ("PYTHONHOME", "PYTHONPATH")):
        return False
    with suppress(OSError):
        is_ours = os.path.samefile(python, sys.executable)
        is_ours &= os.path.dirname(os.path.abspath(python)) == os.path.dirname(sys.executable)
        return is_ours and early.VARIABLE in Path(sysconfig.get_path("purelib"), "daskslurm.pth").read_text()
    return False
