"""Dataclasses to and from JSON values, for records and messages."""

import dataclasses
import functools
import json
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")


def dumps(value: object, indent: int | None = None) -> str:
    return json.dumps(value, default=_fields, indent=indent)


def plain(value: object) -> Any:
    return json.loads(dumps(value))


def load(kind: type[T], value: Any) -> T:
    """Rebuild `kind`. Unknown fields are skipped and absent ones take their default, so formats can grow."""
    return typing.cast(T, _load(kind, value))


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


@functools.cache
def _hints(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _load(kind: Any, value: Any) -> Any:
    if value is None:
        return None
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return kind(**{name: _load(hint, value[name]) for name, hint in _hints(kind).items() if name in value})
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return _load(arguments[0], value)
    if origin in (list, tuple):
        return origin(_load(arguments[0], item) for item in value)
    if origin is dict:
        return {key: _load(arguments[1], item) for key, item in value.items()}
    return value
