"""A child process. It is started and awaited in threads, since its program may lie on a stalled file system."""

import asyncio
import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from daskslurm.process.background import in_thread


class Child:
    """The leader of a process group of its own, so that it can be ended with all that it has started."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self.pid = process.pid
        self.exited = asyncio.ensure_future(in_thread(self._wait))  # its return code
        self.peak_memory = 0  # once it has ended: that of the largest process that it was or waited for
        self._process = process

    def _wait(self) -> int:
        with suppress(ChildProcessError):  # `signal` has just collected it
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
        """Returns whether the group still has a member."""
        try:
            os.killpg(self.pid, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True
