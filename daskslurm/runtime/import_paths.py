"""The modules beside each script of the command, on the scheduler and the workers too."""

import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import PathFinder

import distributed
import psutil

from daskslurm.process import program
from daskslurm.rundir.paths import ENDING_VARIABLE, RUN_VARIABLE


def of_client(address: str) -> tuple[str, ...]:
    """Nothing unless the client is a process of the command, on this node."""
    host, _, port = address.rpartition("/")[2].rpartition(":")
    with suppress(psutil.Error, OSError, ValueError):
        for connection in psutil.net_connections("tcp4"):
            if connection.pid and tuple(connection.laddr) == (host, int(port)):
                return _of_process(psutil.Process(connection.pid))
    return ()


def _of_process(process: psutil.Process) -> tuple[str, ...]:
    environ, argv = process.environ(), process.cmdline()
    if ENDING_VARIABLE not in environ or environ.get(RUN_VARIABLE) != os.environ[RUN_VARIABLE]:
        return ()
    if "from multiprocessing." in " ".join(argv) and (parent := process.parent()):  # it has its parent's paths
        return _of_process(parent)
    directories = [process.cwd(), environ.get("PWD", "/")]  # a script may have left the one that it started in
    return program.import_paths(argv, next((one for one in directories if program.script_of(argv, one)), process.cwd()))


def namesakes(first: str, second: str) -> list[str]:
    """The modules that two scripts' directories both have."""
    if first == second:
        return []
    names = [{module.name for module in pkgutil.iter_modules([directory])} for directory in (first, second)]
    return sorted(names[0] & names[1])


class ImportPaths(distributed.WorkerPlugin):
    """Puts a script's directories first. `earlier` are those of the scripts before it."""

    name = "daskslurm-import-paths"

    def __init__(self, paths: Sequence[str], earlier: Sequence[str]) -> None:
        self.paths, self.earlier = list(paths), list(earlier)

    def setup(self, worker: object = None) -> None:
        ours = list(dict.fromkeys([*self.paths, *self.earlier]))
        sys.path[:] = [*ours, *(path for path in sys.path if path not in ours)]
        importlib.invalidate_caches()
        shadowed = {name for name in list(sys.modules) if "." not in name and self._is_shadowed(name)}
        for name in [name for name in list(sys.modules) if name.partition(".")[0] in shadowed]:
            del sys.modules[name]

    def _is_shadowed(self, name: str) -> bool:
        """Whether it is an earlier script's helper, and this one has its own of that name."""
        file = getattr(getattr(sys.modules.get(name), "__spec__", None), "origin", None) or ""
        place = os.path.dirname(file.removesuffix("/__init__.py"))
        found = PathFinder.find_spec(name, self.paths) if place in self.earlier else None
        return bool(found and found.origin and found.origin != file)
