"""What the source of the command's script shows: the modules that workers will need, and a cluster of its own."""

import ast
import itertools
import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from daskslurm import text
from daskslurm.process import program

# Dask's Client passes these on to a LocalCluster, and refuses them when it has a scheduler's address.
_LOCAL_KEYWORDS = {
    "n_workers",
    "threads_per_worker",
    "processes",
    "memory_limit",
    "dashboard_address",
    "local_directory",
}
_LIBRARIES = {"dask", "distributed", "daskslurm", "numpy", "pandas", "xarray"}
_MOST_STATEMENTS = 50


@dataclass(frozen=True)
class Script:
    import_paths: tuple[str, ...] = ()
    collections: tuple[str, ...] = ()  # of Dask's, those that it imports at its top level
    local_client: str = ""  # where it calls Client with the keywords of a LocalCluster, and with which
    first_imports: str = ""  # the statements with which it begins, as far as they import only known libraries


def scan(command: Sequence[str], directory: str) -> Script:
    """Read the script, and the modules beside it that it imports. One that cannot be parsed shows nothing."""
    file = program.script_of(command, directory) or ""
    options = list(itertools.takewhile(lambda word: word.startswith("-") and word != "-m", command[1:-1]))
    if "-c" in options and "python" in os.path.basename(command[0]):
        file, tree = "the code of -c", _parse(command[command.index("-c") + 1])
    else:
        tree = _read(file)
    imported = [f"{name}." for statement in tree.body for name in _imported(statement)]
    collections = tuple(one for one in program.COLLECTIONS if any(name.startswith(f"{one}.") for name in imported))
    beside = [os.path.join(os.path.dirname(file), f"{name.partition('.')[0]}.py") for name in imported]
    trees = {file: tree} | {path: _read(path) for path in beside}
    calls = (call for path, one in trees.items() for call in _local_clients(os.path.basename(path), one))
    return Script((), collections, next(calls, ""), _first_imports(tree))


def _first_imports(tree: ast.Module) -> str:
    """Stop at the first statement of another kind, since it may set a variable that a later import reads."""

    def is_known(statement: ast.stmt) -> bool:
        packages = {name.partition(".")[0] for name in _imported(statement)}
        return bool(packages) and packages <= _LIBRARIES | sys.stdlib_module_names

    body = tree.body[ast.get_docstring(tree) is not None :]
    return "\n".join(map(ast.unparse, itertools.takewhile(is_known, body[:_MOST_STATEMENTS])))


def _read(file: str) -> ast.Module:
    try:
        with open(file if file.endswith(".py") else os.devnull, "rb") as source:
            return _parse(source.read())
    except OSError:
        return _parse("")


def _parse(source: str | bytes) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def _imported(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.Import):
        return [alias.name for alias in statement.names]
    if isinstance(statement, ast.ImportFrom) and not statement.level:
        return [f"{statement.module}.{alias.name}" for alias in statement.names]
    return []


def _local_clients(file: str, tree: ast.Module) -> list[str]:
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and not node.args)
    calls = (call for call in calls if "address" not in [keyword.arg for keyword in call.keywords])
    return [
        f"{text.one_line(file)}, line {call.lineno}, passes {keyword.arg} to Client"
        for call in calls
        if "Client" in (getattr(call.func, "id", ""), getattr(call.func, "attr", ""))
        for keyword in call.keywords
        if keyword.arg in _LOCAL_KEYWORDS
    ]
