"""A child process is started and awaited in threads, since its program may lie on a stalled file system."""

import asyncio
import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from daskslurm.process.background import in_thread


class Child:
    """Leads a process group of its own, so that it can be ended with all that it has started."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self.pid = process.pid
        self.exited = asyncio.ensure_future(in_thread(self._wait))  # It gives the return code.
        self.peak_memory = 0  # After the exit, this is the peak of the largest process that it was or waited for.
        self._process = process

    def _wait(self) -> int:
        with suppress(ChildProcessError):  # `signal` has just reaped it.
            _, status, usage = os.wait4(self.pid, 0)
            self.peak_memory = usage.ru_maxrss * 1024
            self._process.returncode = os.waitstatus_to_exitcode(status)
        return self._process.wait()

    @classmethod
    async def start(cls, argv: Sequence[str], **options: Any) -> Self:
        return cls(await in_thread(lambda: subprocess.Popen(argv, start_new_session=True, **options)))

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def signal_group(self, number: int) -> bool:
        """Signal the process group, and return whether it still has a member."""
        try:
            os.killpg(self.pid, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True
