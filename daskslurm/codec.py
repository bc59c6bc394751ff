"""Dataclasses to and from JSON values, for records and messages."""

import dataclasses
import enum
import functools
import json
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def dumps(value: object, indent: int | None = None) -> str:
    return json.dumps(value, default=fields, indent=indent)


def plain(value: object) -> Any:
    return json.loads(dumps(value))


def fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def load(kind: type[T], value: Any) -> T:
    """Rebuild `kind`. Unknown fields are skipped and absent ones take their default, so formats can grow.

    Raises TypeError or ValueError for a value of another shape.
    """
    return typing.cast(T, _loader(typing.cast(Any, kind))(value))


def _checked(value: Any, kinds: Any) -> Any:
    if not isinstance(value, kinds):
        raise TypeError(f"a {type(value).__name__} is out of place")
    return value


@functools.cache
def _loader(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return lambda value: value
    if origin in (types.UnionType, typing.Union):
        present = _loader(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin in (list, tuple):
        item = _loader(arguments[0])
        return lambda value: origin(map(item, _checked(value, (list, tuple))))
    if origin is dict:
        item = _loader(arguments[1])
        return lambda value: {key: item(one) for key, one in _checked(value, dict).items()}
    if dataclasses.is_dataclass(kind):
        return _dataclass_loader(kind)
    if issubclass(kind, enum.Enum):
        return lambda value: kind(value)
    return lambda value: _checked(value, (int, float) if kind in (int, float) else kind)


def _dataclass_loader(kind: Any) -> Callable[[Any], Any]:
    hints = typing.get_type_hints(kind)
    loaders = {field.name: _loader(hints[field.name]) for field in dataclasses.fields(kind)}
    return lambda value: kind(
        **{name: loaders[name](one) for name, one in _checked(value, dict).items() if name in loaders}
    )
