"""The first message on a connection to the head, and the head's answer to a visitor.

These are the same in every release, so that `status` and `down` work on an older cluster, and so that two releases
in one job can say so. A field may be added with a default.
"""

from dataclasses import dataclass, field
from typing import Any

from daskslurm.protocol.message import Message


@dataclass(frozen=True, kw_only=True)
class Hello(Message):
    run: str  # a stale contact record may lead to another of the owner's runs, on a port that was used again
    protocol: int = 1


@dataclass(frozen=True, kw_only=True)
class AgentHello(Hello, kind="agent"):
    node: str


@dataclass(frozen=True, kw_only=True)
class PulseHello(Hello, kind="pulse"):
    """An agent's second link, which only carries beats. The workers' network can fail while the first still works."""

    node: str


class LauncherHello(Hello, kind="launcher"):
    pass


class Ping(Hello, kind="ping"):
    """Visitor to head: are you there?"""


class Status(Hello, kind="status"):
    """Visitor to head: how is the cluster?"""


class Down(Hello, kind="down"):
    """Visitor to head: stop the cluster."""


@dataclass(frozen=True)
class Load:
    """The scheduler's figures. None if it was not asked, or is busy."""

    workers: int | None = None
    memory_used: int | None = None
    memory_limit: int | None = None


@dataclass(frozen=True)
class Answer(Message, kind="answer"):
    """Head to visitor."""

    snapshot: Load = Load()
    restarts: int = 0
    lost: dict[str, str] = field(default_factory=dict)  # node -> cause
    usage: dict[str, Any] | None = None  # as in summary.json, so far
    stopping: bool = False
