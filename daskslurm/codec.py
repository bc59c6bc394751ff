"""Convert records and messages, which are dataclasses, to and from JSON."""

import dataclasses
import json
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")


def dumps(value: object, indent: int | None = None) -> str:
    # msgspec's encoder refuses the lone surrogates of undecodable paths, and it writes infinity as null.
    return json.dumps(value, default=fields, indent=indent)


def plain(value: object) -> Any:
    """Return the value as a reader of its JSON would see it, with lists in place of tuples."""
    return json.loads(dumps(value))


def fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def load(kind: type[T], value: Any) -> T:
    """Build a `kind` from JSON values, or raise ValueError.

    Unknown fields are skipped and absent ones take their default, so formats can grow. A whole float passes for an int.
    """
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None
