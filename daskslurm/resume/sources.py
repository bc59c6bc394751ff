"""Digests of code that stay the same when lines move, or when comments and docstrings change."""

import ast
import dis
import hashlib
import importlib.util
import itertools
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType

from daskslurm.imports import own_modules

_STORES_OF_NO_MEANING = [("STORE_NAME", "__firstlineno__"), ("STORE_NAME", "__doc__")]


def instructions(code: CodeType) -> list[tuple[str, object]]:
    """Return each instruction's name and argument, but for those that only mark a line."""
    steps = [
        (one.opname, code.co_consts[one.arg or 0] if one.opcode in dis.hasconst else one.argval)
        for one in dis.get_instructions(code)
        if one.opname not in ("NOP", "EXTENDED_ARG")
    ]
    pairs = itertools.pairwise([*steps, ("", None)])
    return [step for step, following in pairs if following not in _STORES_OF_NO_MEANING]


def _all_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _all_code(constant)


def global_names(code: CodeType) -> list[str]:
    steps = (step for one in _all_code(code) for step in instructions(one))
    return sorted({str(name) for operation, name in steps if operation in ("LOAD_GLOBAL", "LOAD_NAME")})


def assigned_globals(code: CodeType) -> set[object]:
    return {name for one in _all_code(code) for operation, name in instructions(one) if operation == "STORE_GLOBAL"}


def attribute_names(code: CodeType) -> set[str]:
    return {name for one in _all_code(code) for name in one.co_names}


def imported_inside(code: CodeType) -> list[str]:
    """Return what a function's own import statements name."""
    names, module = [], ""
    for operation, name in (step for one in _all_code(code) for step in instructions(one)):
        if operation == "IMPORT_NAME":
            names.append(module := str(name))
        elif operation == "IMPORT_FROM":
            names.append(f"{module}.{name}")
    return names


def own_file(name: str) -> str | None:
    """Return the file of one of the user's own modules, without importing anything."""
    path, search = None, None
    for depth, _ in enumerate(name.split("."), 1):
        prefix = ".".join(name.split(".")[:depth])
        try:
            spec = getattr(sys.modules.get(prefix), "__spec__", None)
            if not spec:
                spec = (
                    importlib.util.find_spec(prefix) if depth == 1 else search and PathFinder.find_spec(prefix, search)
                )
        except (ImportError, ValueError, KeyError):
            return None
        if not spec:
            return None
        path, search = spec.origin if spec.has_location else None, spec.submodule_search_locations
    return path if path and name != "__main__" and own_modules.is_own(name, path) else None


def add_module(name: str, digests: dict[str, str]) -> None:
    """Add the digest of a module of the user's, of its packages, and of those of theirs that they import."""
    if name in digests or not name:
        return
    if path := own_file(name):
        # The file's digest stands for a compiled module, and for one that cannot be parsed.
        digests[name] = own_modules.digest(path)
        with suppress(OSError, SyntaxError, ValueError):
            tree = ast.parse(Path(path).read_bytes())
            digests[name] = hashlib.sha256(ast.unparse(_without_prose(tree)).encode()).hexdigest()
            for imported in _imports(tree, name if path.endswith("__init__.py") else name.rpartition(".")[0]):
                add_module(imported, digests)
    add_module(name.rpartition(".")[0], digests)


def _without_prose(tree: ast.Module) -> ast.Module:
    """Drop the docstrings, and the block that runs only in a script."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
    is_main = "__name__ == '__main__'"
    tree.body = [
        one
        for one in tree.body
        if not (isinstance(one, ast.If) and ast.unparse(one.test) == is_main and not one.orelse)
    ]
    return tree


def _imports(tree: ast.Module, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{module}.{alias.name}" for alias in node.names)
