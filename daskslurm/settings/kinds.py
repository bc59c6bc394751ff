"""Parse the values of options strictly.

Each parser takes text, or what YAML or Python made of it, and raises ValueError with the fix. Sizes and durations
mean what they do in Dask. Its parsers are not used, since importing Dask would slow every launcher down.
"""

import ast
import json
import math
import os
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from daskslurm import text
from daskslurm.errors import UsageError
from daskslurm.settings import limits, sbatch_forms

# A cluster's name is also a file name, and must never look like a job id.
NAME_PATTERN = r"(?!local-)[^\W\d_][\w.-]{0,62}"
_TRUE = ("true", "yes", "on", "1", "y", "t")
_FALSE = ("false", "no", "off", "0", "n", "f")
_NUMBER = r"(\d+\.?\d*(?:e\+?\d+)?|\.\d+)"
_SECONDS = {
    **dict.fromkeys(["", "s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
    "ms": 0.001,
}


@dataclass(frozen=True)
class Kind:
    metavar: str
    parse: Callable[[Any], Any]
    repeats: bool = False
    choices: tuple[str, ...] = ()
    typed_by_yaml: bool = False  # Any other value in a config file reaches `parse` as the text that was written.


def parse(kind: Kind, value: object, name: str) -> Any:
    """Parse an argument that is not a setting, or raise `UsageError`."""
    try:
        return kind.parse(value)
    except ValueError as error:
        raise UsageError(f"bad value {value!r} for {name}", str(error)) from None


def _word(value: object) -> str:
    return str(value).strip().lower()


def _boolean(value: object) -> bool:
    if _word(value) not in _TRUE + _FALSE:
        raise ValueError("use true or false")
    return _word(value) in _TRUE


def choice(*names: str, true: str = "", false: str = "") -> Kind:
    def parse(value: object) -> str:
        word = _word(value).replace("_", "-")
        if word in names:
            return word
        if true and word in _TRUE + _FALSE:
            return true if word in _TRUE else false
        raise ValueError(f"the nearest is {text.nearest(word, names)!r} (one of {', '.join(names)})")

    return Kind("|".join(names), parse, choices=names)


def whole(least: int) -> Kind:
    def parse(value: object) -> int:
        if not re.fullmatch(r"[0-9]{1,9}", _word(value)) or int(_word(value)) < least:
            raise ValueError(f"use a whole number, {least} or more")
        return int(_word(value))

    return Kind("N", parse)


def _bytes(value: object) -> int:
    match = re.fullmatch(_NUMBER + r"\s*(?:([kmgtp])(i?))?b?", _word(value))
    if not match or not math.isfinite(float(match[1])):
        raise ValueError("use a size such as 4GB or 4GiB")
    power = "kmgtp".index(match[2]) + 1 if match[2] else 0
    base = 1024 if match[3] else 1000
    return int(float(match[1]) * base**power)


def _size(value: object) -> int:
    if _bytes(value) < 2**20:
        raise ValueError("use a size of 1MiB or more, with its unit, such as 4GB")
    return _bytes(value)


def _memory_limit(value: object) -> float | None:
    """Parse a limit as `dask worker` does: a number up to 1 is a fraction, and 0 is no limit."""
    if _word(value) == "auto":
        return None
    if _word(value) == "none":
        return 0
    if re.fullmatch(_NUMBER, _word(value)) and float(_word(value)) <= 1:
        return float(_word(value))
    return _size(value)


def _slurm_memory(value: object) -> str:
    """Return a size for sbatch. Its own forms keep their meaning, so a bare number is MiB."""
    word = _word(value).replace(" ", "")
    if re.fullmatch(r"\d{1,8}|\d+[kmgt]b?", word):
        return word.upper()
    if fraction := re.fullmatch(r"(\d*\.\d+[kmgt])b?", word):
        word = f"{fraction[1]}ib"
    return f"{math.ceil(_size(word) / 2**20)}M"


def _gpu_share(value: object) -> float:
    """Parse a share of a GPU: a number up to 1 is a fraction, and anything else is a size."""
    if re.fullmatch(_NUMBER, _word(value)) and float(_word(value)) <= 1:
        return float(_word(value))
    try:
        return _size(value) if _bytes(value) else 0
    except ValueError:
        raise ValueError("use a fraction of the GPU such as 0.7, or a size such as 20GB") from None


def _duration(value: object) -> float:
    if clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", _word(value)):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    match = re.fullmatch(_NUMBER + r"\s*([a-z]*)", _word(value))
    if not match or match[2] not in _SECONDS or not math.isfinite(float(match[1])):
        raise ValueError("use a duration such as 90, 90s, 5m or 1:30:00")
    return float(match[1]) * _SECONDS[match[2]]


def _timeout(value: object) -> float:
    if _duration(value) == 0:
        raise ValueError("use a duration above zero, such as 90s or 5m")
    return _duration(value)


def _timeout_or_none(value: object) -> float | None:
    if _word(value) in ("none", "never", *_FALSE):
        return None
    return _duration(value) or None


def _line(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | os.PathLike):
        raise ValueError("use text, in quotes")
    if not str(value).strip() or re.search(r"[\r\n\0]", str(value)):
        raise ValueError("use one line of text")
    return str(value)


def _cluster_name(value: object) -> str:
    name = _line(value).strip()
    if not re.fullmatch(NAME_PATTERN, name):
        raise ValueError('use up to 63 letters, digits, "_", "-" and "."; begin with a letter, and not with "local-"')
    return name


def _path(value: object) -> str:
    # Variables stay, for the node that uses the path to expand: $TMPDIR differs from node to node.
    path = os.path.expanduser(_line(value))
    return path if path.startswith("$") else os.path.abspath(path)


def _command_line(value: object) -> str:
    try:
        shlex.split(_line(value))
    except ValueError:
        raise ValueError("use one line, and close its quotes") from None
    return str(value)


def _slurm_time(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError('write it as text, in quotes: "1:00:00" (sbatch takes a bare number for minutes)')
    if re.fullmatch(_NUMBER + r"\s*[a-z]+", _word(value)):
        return str(math.ceil(_timeout(value) / 60))
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}|infinite|unlimited", _word(value)):
        raise ValueError("use one of Slurm's forms, such as 30, 1:00:00 or 2-12:00:00")
    return value.strip()


def _module(value: object) -> str:
    if _line(value).endswith(".py"):
        return os.path.abspath(os.path.expanduser(str(value)))
    if not all(part.isidentifier() for part in _line(value).split(".")):
        raise ValueError("use the name of a module, such as dask.dataframe, or of a .py file")
    return str(value)


def _shell_text(value: object) -> str:
    if not isinstance(value, str) or "\0" in value:
        raise ValueError("use text, in quotes")
    return value.replace("\r\n", "\n")


def node_range(value: object) -> tuple[str, int, int]:
    """Return the group, which may be empty, and the minimum and maximum number of nodes."""
    if not isinstance(value, str):
        raise ValueError('write it as text, in quotes: "1:16"')
    if not (match := re.fullmatch(r"\s*(?:([^=\s][^=]*?)\s*=\s*)?([0-9]{1,9})\s*:\s*([0-9]{1,9})\s*", value)):
        raise ValueError("write the least and the most nodes as 1:16, or for a group as gpu=0:4")
    if int(match[2]) > int(match[3]):
        raise ValueError(f"put the least first, as in {match[3]}:{match[2]}")
    return match[1] or "", int(match[2]), int(match[3])


def _range(value: object) -> str:
    group, least, most = node_range(value)
    return f"{group}={least}:{most}" if group else f"{least}:{most}"


def _several(metavar: str, parse: Callable[[Any], str]) -> Kind:
    def parse_all(value: object) -> tuple[str, ...]:
        return tuple(map(parse, value if isinstance(value, list | tuple) else [value]))

    return Kind(metavar, parse_all, repeats=True)


def _slurm_arguments(value: object) -> tuple[str, ...]:
    lines = value if isinstance(value, list | tuple) else [value]
    return tuple(word for line in lines for word in sbatch_forms.words(_line(line)))


def literal(typed: str) -> Any:
    """Give numbers, booleans, null, lists and mappings their type. Return anything else as it was typed."""
    constants = {"true": True, "false": False, "none": None, "null": None}
    if typed.lower() in constants:
        return constants[typed.lower()]
    if re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?|\[.*\]|\{.*\}", typed, re.DOTALL):
        for parse in (json.loads, ast.literal_eval):
            try:
                value = json.loads(json.dumps(parse(typed)))
            except (ValueError, SyntaxError, TypeError):
                continue
            except (RecursionError, MemoryError):
                raise ValueError(limits.TOO_DEEP) from None
            limits.check_shape(value)
            return value
    return typed


def _pairs(value: object, convert: Callable[[str], Any]) -> dict[str, Any]:
    if isinstance(value, Mapping):
        try:
            return dict(json.loads(json.dumps(dict(value))))
        except (TypeError, ValueError):
            raise ValueError("use only text, numbers, booleans, lists and mappings; put dates in quotes") from None
    pairs: dict[str, Any] = {}
    for number, item in enumerate(value if isinstance(value, list | tuple) else [value], 1):
        if isinstance(whole := literal(str(item)), dict):
            pairs |= whole
            continue
        key, equals, typed = str(item).partition("=")
        if not equals or not key.strip():
            raise ValueError(f"write each as KEY=VALUE, which value {number} is not")  # It may be a secret.
        pairs[key.strip()] = convert(typed)
    return pairs


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Turn {"a": {"b": 1}} into {"a.b": 1}."""
    flat = {}
    for key, value in tree.items():
        if isinstance(value, Mapping) and value and not any("." in str(inner) for inner in value):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _variables(value: object) -> dict[str, str]:
    pairs = _pairs(value, str)
    for name, item in pairs.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name):
            raise ValueError(f"{name!r} cannot name a variable; use letters, digits and _")
        if isinstance(item, bool) or not isinstance(item, str | int | float) or "\0" in str(item):
            raise ValueError(f"put the value of {name} in quotes")
    return {name: str(item) for name, item in pairs.items()}


def _keywords(value: object) -> dict[str, Any]:
    return {key.replace("-", "_"): item for key, item in _pairs(value, literal).items()}


BOOLEAN = Kind("", _boolean)
SIZE = Kind("SIZE", _size, typed_by_yaml=True)
MEMORY_LIMIT = Kind("SIZE|FRACTION", _memory_limit, typed_by_yaml=True)
SLURM_MEMORY = Kind("SIZE", _slurm_memory)
SHARE = Kind("SIZE|FRACTION", _gpu_share, typed_by_yaml=True)
DURATION = Kind("DURATION", _duration, typed_by_yaml=True)
TIMEOUT = Kind("DURATION", _timeout, typed_by_yaml=True)
TIMEOUT_OR_NONE = Kind("DURATION", _timeout_or_none, typed_by_yaml=True)
TEXT = Kind("TEXT", _line)
JOB = Kind("JOB", lambda value: _line(value).strip())
RANGES = _several("[GROUP=]MIN:MAX", _range)
NAME = Kind("NAME", _cluster_name)
PATH = Kind("PATH", _path)
COMMAND_LINE = Kind("COMMAND", _command_line)
SLURM_TIME = Kind("TIME", _slurm_time)
MODULES = _several("MODULE", _module)
ARGUMENTS = Kind("ARG", _slurm_arguments, repeats=True)
SHELL_LINES = _several("LINE", _shell_text)
CONFIG = Kind("KEY=VALUE", lambda value: flatten(_pairs(value, literal)), repeats=True, typed_by_yaml=True)
VARIABLES = Kind("NAME=VALUE", _variables, repeats=True)
KEYWORDS = Kind("KEY=VALUE", _keywords, repeats=True, typed_by_yaml=True)
# Values of these kinds are kept out of logs and command lines.
MAY_BE_SECRET = (CONFIG, VARIABLES, KEYWORDS)
