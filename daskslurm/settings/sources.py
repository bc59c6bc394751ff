"""Read Dask's config files and variables.

`dask.config` cannot do this for us. Importing it is slow and fails on a broken file, it does not say which file a value
came from, and it turns `account: 0123` into 83.
"""

import ast
import os
import site
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from daskslurm import text
from daskslurm.errors import UsageError
from daskslurm.settings import kinds, limits
from daskslurm.settings.options import OPTIONS
from daskslurm.settings.other_names import as_keyword

_PREFIX = "DASK_DASKSLURM__"


@dataclass(frozen=True)
class Source:
    name: str
    ours: Mapping[Any, Any]
    dasks: Mapping[str, Any]
    beyond_json: tuple[str, ...] = ()  # the sections that hold a date, say, or a number as a key


def read_file(path: Path) -> Source:
    name = text.path(path)
    content = _content(path)
    tree = _parse(path, content) or {}
    if not isinstance(tree, dict):
        raise UsageError(f"{name} does not hold a mapping", "put our keys under `daskslurm:`")
    ours = tree.pop("daskslurm", None) or {}
    if not isinstance(ours, dict):
        raise UsageError(f"`daskslurm` in {name} is not a mapping", "write `key: value` lines under it")
    if ours:
        ours = _prefer_text(ours, _parse(path, content, as_text=True)["daskslurm"])
    for key in tree:
        if text.nearest(str(key).lower().partition(".")[0], ["daskslurm"], cutoff=0.85):
            raise UsageError(f"unknown key {key!r} in {name}", "put our keys under `daskslurm:`")
    return Source(name, ours, kinds.flatten(tree), tuple(str(key) for key in tree if not is_json(tree[key])))


def _prefer_text(typed: Any, written: Any) -> Any:
    """Prefer the text to YAML's values, which make 83 of 0123, except for the options that need YAML's types."""
    if not (isinstance(typed, dict) and isinstance(written, dict) and len(typed) == len(written)):
        return written
    values = {}
    for (name, as_text), value in zip(written.items(), typed.values(), strict=True):
        option = OPTIONS.get(as_keyword(name))
        values[name] = value if option and option.kind.typed_by_yaml else as_text
        if name == "presets" and isinstance(value, dict) and len(value) == len(as_text):
            values[name] = dict(zip(as_text, map(_prefer_text, value.values(), as_text.values()), strict=True))
    return values


def is_json(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and is_json(inner) for key, inner in value.items())
    return all(map(is_json, value)) if isinstance(value, list) else isinstance(value, str | int | float | None)


def parse_yaml(path: Path) -> Any:
    return _parse(path, _content(path))


def _content(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(limits.MOST_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {text.path(path)}: {error.strerror}", "check the path") from None


def _parse(path: Path, content: bytes, as_text: bool = False) -> Any:
    import yaml

    loader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    if as_text:
        loader = type("TextLoader", (loader,), {})
        for tag in ("bool", "int", "float", "timestamp"):
            loader.add_constructor(f"tag:yaml.org,2002:{tag}", loader.construct_scalar)
    try:
        _check_limits(path, content, loader)
        return yaml.load(content, loader)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        place = text.path(path) + (f", line {mark.line + 1}," if mark else "")
        raise UsageError(f"{place} is not valid YAML: {problem}", "indent with spaces; save as UTF-8") from None


def _check_limits(path: Path, content: bytes, loader: type) -> None:
    try:
        if len(content) > limits.MOST_FILE_BYTES:
            raise ValueError(f"it is over {text.size(limits.MOST_FILE_BYTES)}")
        limits.check_yaml(content, loader)
    except ValueError as error:
        fix = "keep only settings in it, and name a file for any data"
        raise UsageError(f"{text.path(path)} cannot be used: {error}", fix) from None


def dask_files(environ: Mapping[str, str]) -> Iterator[Source]:
    """Yield the files that Dask reads, from the lowest priority to the highest."""
    return map(read_file, _dask_paths(environ))


def as_written(key: str, number: int) -> str:
    """Return a number of Dask's config as its file spells it, since YAML makes 83 of 0123 and 5400 of 1:30:00."""
    for path in reversed(list(_dask_paths(os.environ))):
        if read_file(path).dasks.get(key) == number:
            return str(kinds.flatten(_parse(path, _content(path), as_text=True))[key])
    return str(number)


def _dask_paths(environ: Mapping[str, str]) -> Iterator[Path]:
    places = [
        environ.get("DASK_ROOT_CONFIG", "/etc/dask"),
        *(os.path.join(prefix, "etc", "dask") for prefix in (sys.prefix, *site.PREFIXES)),
        os.path.expanduser("~/.config/dask"),
        *filter(None, [environ.get("DASK_CONFIG")]),
    ]
    distinct = reversed(dict.fromkeys(reversed(places)))  # A repeated place counts at its last position.
    for place in map(Path, distinct):
        if os.access(place, os.R_OK):
            yield from files_at(place)


def files_at(place: Path) -> list[Path]:
    if not (os.path.isdir(place) and os.access(place, os.R_OK)):
        return [place]
    files = (file for file in sorted(place.iterdir()) if file.suffix.lower() in (".json", ".yaml", ".yml"))
    return [file for file in files if os.access(file, os.R_OK)]


def variables(environ: Mapping[str, str]) -> Iterator[Source]:
    for name, typed in sorted(environ.items()):
        if name.startswith(_PREFIX):
            option, _, inner = name.removeprefix(_PREFIX).partition("__")
            if inner:
                key = inner if option.lower().endswith("env") else inner.lower().replace("__", ".")
                yield Source(name, {option: [f"{key}={typed}"]}, {})
            else:
                yield Source(name, {option: _unwrap(typed)}, {})
        elif name.startswith("DASK_") and name not in ("DASK_CONFIG", "DASK_ROOT_CONFIG"):
            try:
                yield Source(name, {}, {variable_key(name): kinds.literal(typed)})
            except ValueError as error:
                raise UsageError(f"bad value for {name}", str(error)) from None


def _unwrap(typed: str) -> Any:
    """Dask reads a variable as a Python literal. Numbers stay text here, for the option's own parser."""
    if typed[:1] in "[{'\"":
        try:
            return ast.literal_eval(typed)
        except (ValueError, SyntaxError, RecursionError, MemoryError):
            return typed
    return None if typed.lower() == "null" else typed


def variable_key(name: str) -> str:
    return canonical(name.removeprefix("DASK_").replace("__", "."))


def canonical(key: str) -> str:
    """Normalize a key. Dask takes hyphens and underscores as the same, and its variables carry no letter case."""
    return key.lower().replace("_", "-")
