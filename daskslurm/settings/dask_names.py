"""Catch misspelt Dask keys and keywords before anything starts, from Dask's files and without importing it."""

import ast
import functools
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from daskslurm import text
from daskslurm.settings import sources

_CONSTRUCTORS = {
    "scheduler_option": [("distributed", "scheduler.py", "Scheduler")],
    "worker_option": [
        ("distributed", "nanny.py", "Nanny"),
        ("distributed", "worker.py", "Worker"),
        ("dask_cuda", "cuda_worker.py", "CUDAWorker"),
    ],
}
# Keywords that the plan depends on, and the option that sets each.
_OURS = {
    "host": "--interface",
    "interface": "--interface",
    "protocol": "--mode",
    "security": "--security",
    "scheduler_file": "--scheduler-file",
    "local_directory": "--local-directory",
    "idle_timeout": "--idle-timeout",
    "rmm_pool_size": "--rmm-pool-size",
    "device_memory_limit": "--device-memory-limit",
    "name": "no name: each worker is named after its node",
    "worker_class": "--worker-option preload=MODULE",
}


def check(option: str, value: Any) -> None:
    if option in _CONSTRUCTORS:
        for keyword in value:
            _check_keyword(option, keyword)
    elif option in ("set", "scheduler_set", "worker_set"):
        for key in value:
            _check_key(key)


def _file(package: str, name: str) -> Path | None:
    spec = find_spec(package)
    path = Path(spec.origin).with_name(name) if spec and spec.origin else None
    return path if path and path.is_file() else None


@functools.cache
def _keywords(package: str, name: str, class_name: str) -> list[str]:
    path = _file(package, name)
    return [
        argument.arg
        for node in (ast.parse(path.read_bytes()).body if path else [])
        if isinstance(node, ast.ClassDef) and node.name == class_name
        for method in node.body
        if isinstance(method, ast.FunctionDef) and method.name == "__init__"
        for argument in method.args.args[1:] + method.args.kwonlyargs
    ]


def _check_keyword(option: str, keyword: str) -> None:
    if keyword in _OURS:
        raise ValueError(f"daskslurm sets {keyword} itself; use {_OURS[keyword]}")
    known = [name for constructor in _CONSTRUCTORS[option] for name in _keywords(*constructor)]
    if known and keyword not in known:
        raise ValueError(f"Dask has no keyword {keyword!r}; the nearest is {text.nearest(keyword, known)!r}")


@functools.cache
def _defaults() -> Any:
    path = _file("distributed", "distributed.yaml")
    return sources.parse_yaml(path) if path else {}


def _check_key(key: str) -> None:
    """Any library may add keys, so only a near miss of one of distributed's is an error."""
    tree, parts = _defaults(), sources.canonical(key).split(".")
    for depth, part in enumerate(parts):
        if not isinstance(tree, dict) or part.endswith("environ") or part == "distributed-ucxx":
            return
        children = {sources.canonical(name): child for name, child in tree.items()}
        if part not in children:
            if nearest := text.nearest(part, children, cutoff=0.82):
                meant = ".".join([*parts[:depth], nearest, *parts[depth + 1 :]])
                raise ValueError(f"Dask has no key {key!r}; the nearest is {meant!r}")
            return
        tree = children[part]
