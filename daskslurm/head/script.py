"""What the command's script shows, unrun, of the modules that workers will need."""

import ast
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from daskslurm.process import program

# A worker imports one of these as soon as it gets a task of it.
_COLLECTIONS = ("dask.array", "dask.bag", "dask.dataframe")


@dataclass(frozen=True)
class Script:
    import_paths: tuple[str, ...] = ()
    collections: tuple[str, ...] = ()


def collections(command: Sequence[str], directory: str) -> tuple[str, ...]:
    """Those of Dask's that the script imports at its top level. Python will say what is wrong with a broken one."""
    file = program.script_of(command, directory)
    if not file or not file.endswith(".py"):
        return ()
    try:
        with open(file, "rb") as source, warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source.read())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return ()
    imported = [f"{name}." for statement in tree.body for name in _imported(statement)]
    return tuple(one for one in _COLLECTIONS if any(name.startswith(f"{one}.") for name in imported))


def _imported(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.Import):
        return [alias.name for alias in statement.names]
    if isinstance(statement, ast.ImportFrom) and not statement.level:
        return [f"{statement.module}.{alias.name}" for alias in statement.names]
    return []
