"""What all messages share. Each is a dataclass, and travels as a JSON object on one line."""

import json
from dataclasses import dataclass
from typing import ClassVar

from daskslurm import codec

# Raise it with any change to a message between the launcher, the head and the agents.
VERSION = 9

_KINDS: dict[str, type["Message"]] = {}


class Message:
    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str = "") -> None:
        if kind:
            cls.kind = kind
            assert _KINDS.setdefault(kind, cls) is cls, kind


@dataclass(frozen=True)
class Heartbeat(Message, kind="beat"):
    """The sender is alive, and has received this many numbered messages."""

    received: int = 0


@dataclass(frozen=True)
class Unknown(Message):
    """This stands for a message that this release cannot read."""

    name: str


def encode(message: Message, number: int = 0) -> bytes:
    # The line break in front ends whatever a killed writer left unfinished.
    return f"\n{codec.dumps({'kind': message.kind, 'n': number, **codec.fields(message)})}\n".encode()


def decode(line: bytes) -> tuple[int, Message] | None:
    """Return the message with its number, which is 0 if it has none, or None for an empty or unfinished line."""
    try:
        value = json.loads(line)
    except ValueError:
        return None
    try:
        return value.get("n", 0), codec.load(_KINDS[value["kind"]], value)
    except (KeyError, TypeError, ValueError):
        return value.get("n", 0), Unknown(value["kind"])


def release() -> str:
    from importlib.metadata import version  # It is slow to import.

    return f"{version('daskslurm')}/{VERSION}"
