"""The first message on a connection to the head, and the head's answer to a visitor.

These are the same in every release, so that `status` and `down` work on an older cluster, and so that two releases
in one job can say so. A field may be added with a default.
"""

from dataclasses import dataclass, field
from typing import Any

from daskslurm.protocol.message import Message
from daskslurm.rundir.records import JobRow, Scaling, Size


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


@dataclass(frozen=True, kw_only=True)
class JobHello(Hello, kind="job"):
    """From the head of a job that joins."""

    job: str
    cluster: str  # Slurm's
    directory: str  # of its run, which no other has
    hosts: tuple[str, ...]
    group: str
    resources: tuple[str, ...]
    order: int = 0


class Ping(Hello, kind="ping"):
    """Visitor to head: are you there?"""


class Status(Hello, kind="status"):
    """Visitor to head: how is the cluster?"""


class Down(Hello, kind="down"):
    """Visitor to head: stop the cluster."""


@dataclass(frozen=True, kw_only=True)
class Scale(Hello, kind="scale"):
    """Visitor to head: give a group this size."""

    scaling: Scaling


class ListJobs(Hello, kind="jobs"):
    """Visitor to head: which jobs and groups are there? Unlike `Status`, it does not wait for the scheduler."""


@dataclass(frozen=True)
class GroupRow:
    name: str
    size: Size | None
    nodes: int  # that run
    workers: int
    wanted_nodes: int  # with those that wait or join
    note: str = ""  # why it is not the size that was asked for
    paused: bool = False  # after failures
    held: bool = False  # by a limit of the site's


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
    jobs: tuple[JobRow, ...] = ()  # the live ones, the first job first
    groups: tuple[GroupRow, ...] = ()
    warnings: tuple[str, ...] = ()  # of the jobs that have joined
