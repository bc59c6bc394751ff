"""What the command's script shows, unrun, of the modules that it will need."""

import ast
import asyncio
import os
import shutil
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import PathFinder
from itertools import takewhile

from daskslurm.supervise.tasks import in_thread

# A worker imports one of these as soon as it gets a task of it.
_COLLECTIONS = ("dask.array", "dask.bag", "dask.dataframe")
# Slow to import, and known to do nothing then that needs the cluster.
_LIBRARIES = {"dask", "distributed", "numpy", "pandas"}
_HARMLESS = _LIBRARIES | {"daskslurm"} | sys.stdlib_module_names
_READ_DEADLINE = 2.0


@dataclass(frozen=True)
class Script:
    collections: tuple[str, ...] = ()
    opening: str = ""  # its first imports, where they may run ahead of the rest
    position: int = 0  # of its name in the command


def find(command: Sequence[str], directory: str) -> str | None:
    scripts = [word for word in command if word.endswith(".py")]
    scripts += [word for word in command[:1] if "/" in word and "python" not in os.path.basename(word)]
    files = (os.path.realpath(os.path.join(directory, script)) for script in scripts)
    return next(filter(os.path.isfile, files), None)


def import_paths(command: Sequence[str], directory: str) -> tuple[str, ...]:
    """Where the command finds its own modules: beside its script, and in the working directory."""
    file = find(command, directory)
    return tuple(dict.fromkeys([os.path.dirname(file) if file else directory, directory]))


def read(command: Sequence[str], directory: str, search_path: str | None) -> Script:
    """A script that cannot be read shows nothing. Python will say what is wrong with it."""
    file = find(command, directory)
    if not file or not file.endswith(".py"):
        return Script()
    try:
        with open(file, "rb") as source, warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source.read())
        shadows = _shadows_a_module(os.path.dirname(file))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return Script()
    imported = [f"{name}." for statement in tree.body for name in _imported(statement)]
    collections = tuple(one for one in _COLLECTIONS if any(name.startswith(f"{one}.") for name in imported))
    position = 2 if tuple(command[1:2]) == ("-u",) else 1
    if find(command[position : position + 1], directory) != file or not _is_our_python(command[0], search_path):
        return Script(collections)
    if shadows or any(name.startswith("inspect.") for name in imported):  # it would see the frame below its own
        return Script(collections)
    return Script(collections, _opening(tree), position)


async def read_in_time(command: Sequence[str], directory: str, search_path: str | None) -> Script:
    """Its directory may be huge, or on a slow mount, and all that this can gain is a second."""
    with suppress(TimeoutError):
        return await asyncio.wait_for(in_thread(lambda: read(command, directory, search_path)), _READ_DEADLINE)
    return Script()


def _shadows_a_module(directory: str) -> bool:
    """The first imports run without the script's directory, so that none of the user's code can."""
    names = filter(str.isidentifier, (name.removesuffix(".py") for name in os.listdir(directory)))
    found = (PathFinder.find_spec(name, [directory]) for name in names if PathFinder.find_spec(name))
    return any(spec and spec.origin for spec in found)


def _is_our_python(name: str, search_path: str | None) -> bool:
    program = shutil.which(name, path=search_path)
    if not program or not os.path.samefile(program, sys.executable):
        return False
    # Every virtual environment links to the same interpreter.
    return os.path.samefile(os.path.dirname(program) or ".", os.path.dirname(sys.executable))


def _imported(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.Import):
        return [alias.name for alias in statement.names]
    if isinstance(statement, ast.ImportFrom) and not statement.level:
        return [f"{statement.module}.{alias.name}" for alias in statement.names]
    return []


def _opening(tree: ast.Module) -> str:
    """It ends at any other statement or module, which might set what a later import reads."""

    def packages(statement: ast.stmt) -> set[str]:
        return {name.partition(".")[0] for name in _imported(statement)}

    body = tree.body[ast.get_docstring(tree) is not None :]
    opening = list(takewhile(lambda statement: set() < packages(statement) <= _HARMLESS, body))
    return "\n".join(map(ast.unparse, opening)) if any(packages(one) & _LIBRARIES for one in opening) else ""
