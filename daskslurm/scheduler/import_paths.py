"""The scheduler and the workers can import the modules beside each script of the command."""

import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import PathFinder

import distributed
import psutil

from daskslurm.process import program
from daskslurm.rundir.paths import ENDING_VARIABLE, RUN_VARIABLE


@dataclass(frozen=True)
class Program:
    """Describes a client that is a process of the command, or of `daskslurm run`."""

    script: str | None
    paths: tuple[str, ...]
    process: str = ""  # It is the same for all the clients of one process.


def of_client(client: str, address: str) -> Program | None:
    if place := program.from_client_id(client):
        # Dask ends a client's id with a UUID, whose last two fields stand for the process and its host.
        name, *_, process, host = client.rsplit("-", 5)
        return Program(place[0], program.paths_of(*place), f"{name} {process} {host}")
    host, _, port = address.rpartition("/")[2].rpartition(":")
    with suppress(psutil.Error, OSError, ValueError):
        for connection in psutil.net_connections("tcp4"):
            if connection.pid and tuple(connection.laddr) == (host, int(port)):
                return _of_process(psutil.Process(connection.pid))
    return None


def _of_process(process: psutil.Process) -> Program | None:
    environ = process.environ()
    argv = process.cmdline()
    if ENDING_VARIABLE not in environ or environ.get(RUN_VARIABLE) != os.environ[RUN_VARIABLE]:
        return None
    # Such a child has its parent's paths.
    if "from multiprocessing." in " ".join(argv) and (parent := process.parent()):
        return _of_process(parent)
    directories = [process.cwd(), environ.get("PWD", "/")]  # A script may have left the directory that it started in.
    directory = next((one for one in directories if program.script_of(argv, one)), process.cwd())
    script = program.script_of(argv, directory)
    return Program(script, program.paths_of(script, directory), f"{process.pid} {process.create_time()}")


def hidden_modules(script: Program, paths: Sequence[str]) -> list[str]:
    """Return the modules beside the script that a directory earlier in `paths` has too."""
    if not (earlier := script.paths and paths[: paths.index(script.paths[0])]):
        return []
    theirs, own = ({module.name for module in pkgutil.iter_modules(one)} for one in (earlier, script.paths[:1]))
    return sorted((theirs & own) - {os.path.basename(script.script or "").removesuffix(".py")})


class ImportPaths(distributed.WorkerPlugin):
    """Puts a script's directories first. `earlier` are those of the scripts before it."""

    name = "daskslurm-import-paths"

    def __init__(self, paths: Sequence[str], earlier: Sequence[str]) -> None:
        self.paths = list(paths)
        self.earlier = list(earlier)

    def setup(self, worker: object = None) -> None:
        ours = list(dict.fromkeys([*self.paths, *self.earlier]))
        sys.path[:] = [*ours, *(path for path in sys.path if path not in ours)]
        importlib.invalidate_caches()
        shadowed = {name for name in list(sys.modules) if "." not in name and self._is_shadowed(name)}
        for name in [name for name in list(sys.modules) if name.partition(".")[0] in shadowed]:
            del sys.modules[name]

    def _is_shadowed(self, name: str) -> bool:
        """Return whether an earlier script's module is loaded, and this script has its own of that name."""
        file = getattr(getattr(sys.modules.get(name), "__spec__", None), "origin", None) or ""
        place = os.path.dirname(file.removesuffix("/__init__.py"))
        found = PathFinder.find_spec(name, self.paths) if place in self.earlier else None
        return bool(found and found.origin and found.origin != file)
