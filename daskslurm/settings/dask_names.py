"""Catch mistakes in Dask's config, and keywords that daskslurm sets itself, without importing Dask."""

import functools
import re
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from daskslurm import text
from daskslurm.errors import UsageError
from daskslurm.settings import kinds, sources

# The plan depends on these keywords, so each must be set through our option.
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
_FRACTIONS = [f"distributed.worker.memory.{name}" for name in ("target", "spill", "pause", "terminate", "transfer")]


def check(option: str, value: Any, as_dask_reads_it: Mapping[str, Any]) -> None:
    """Raise ValueError for a reserved keyword or a misspelt key. Keys of a Dask config file pass, as in Dask."""
    if option in ("scheduler_option", "worker_option"):
        for keyword in value:
            _check_keyword(keyword)
    elif option in ("set", "scheduler_set", "worker_set"):
        for key in value:
            if key not in as_dask_reads_it:
                check_key(key)


def _file(package: str, name: str) -> Path | None:
    spec = find_spec(package)
    path = Path(spec.origin).with_name(name) if spec and spec.origin else None
    return path if path and path.is_file() else None


def _check_keyword(keyword: str) -> None:
    if keyword in _OURS:
        raise ValueError(f"daskslurm sets {keyword} itself; use {_OURS[keyword]}")


@functools.cache
def _defaults(package: str = "distributed") -> Any:
    path = _file(package, f"{package}.yaml")
    return sources.parse_yaml(path) if path else {}


def check_key(key: str) -> None:
    """Raise ValueError for a near miss of one of distributed's keys. Others pass, since any library may add keys."""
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


def corrections(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return corrected values for those that Dask accepts at first and fails on later."""
    return _empty_sections(config) | _unquoted_numbers(config)


def _empty_sections(config: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each empty section with {}. YAML reads it as None, which breaks every refresh of the config."""
    empty = [key for key, value in config.items() if value is None]
    known = [sources.canonical(key) for key in kinds.flatten(_defaults("dask") | _defaults())] if empty else []
    return {key: {} for key in empty if any(name.startswith(f"{sources.canonical(key)}.") for name in known)}


def _unquoted_numbers(config: Mapping[str, Any]) -> dict[str, Any]:
    texts = {key: value for key, value in config.items() if isinstance(value, str) and key.startswith("distributed.")}
    if not texts:
        return {}
    defaults = {sources.canonical(key): value for key, value in kinds.flatten(_defaults()).items()}
    numbers = {}
    for key, typed in texts.items():
        if type(defaults.get(sources.canonical(key))) not in (int, float):
            continue
        value = kinds.literal(re.sub(r"^\.", "0.", typed.strip()))
        if isinstance(value, int | float):
            numbers[key] = value
        elif sources.canonical(key) in _FRACTIONS:
            raise UsageError(f"bad value {typed[:80]!r} for {key}", "use a fraction such as 0.7, or false")
    return numbers
