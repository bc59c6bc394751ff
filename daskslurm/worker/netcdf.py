"""A worker's event loop must not call netCDF4, which crashes if a task uses it at the same moment.

xarray closes a file when its last reference goes. That is often on the event loop, as it forgets a finished task.
"""

import asyncio
import sys
import threading
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any


def close_files_between_tasks(executor: Executor) -> bool:
    """Have the tasks' thread close those files. Call it on the event loop; it returns whether xarray is loaded yet."""
    manager = getattr(sys.modules.get("xarray.backends.file_manager"), "CachingFileManager", None)
    if not (manager and (close := getattr(manager, "__del__", None))):
        return False
    loop = asyncio.get_running_loop()
    loops_thread = threading.get_ident()

    def submit(file: Any) -> None:
        with suppress(RuntimeError):  # The worker is closing.
            executor.submit(close, file)

    def close_later(file: Any) -> None:
        if threading.get_ident() == loops_thread and loop.is_running():
            loop.call_soon_threadsafe(submit, file)  # The collector may have interrupted a call to the executor.
        else:
            close(file)

    manager.__del__ = close_later
    return True
