"""The first message on a connection to the head, and the head's answer to a request.

These are the same in every release, so that `status` and `down` work on an older cluster, and so that two releases
in one job can say so. A field may be added with a default.
"""

from dataclasses import dataclass, field
from typing import Any

from daskslurm.protocol.message import Message
from daskslurm.rundir.records import JobRow, ScaleRequest, Size


@dataclass(frozen=True, kw_only=True)
class Hello(Message):
    run: str  # A stale contact record may lead to another of the owner's runs, on a port that was used again.
    protocol: int = 1


@dataclass(frozen=True, kw_only=True)
class AgentHello(Hello, kind="agent"):
    node: str


@dataclass(frozen=True, kw_only=True)
class WorkerNetworkHello(Hello, kind="pulse"):
    """Opens an agent's second link, for heartbeats. The workers' network can fail while the first link works."""

    node: str


class LauncherHello(Hello, kind="launcher"):
    pass


@dataclass(frozen=True, kw_only=True)
class JobHello(Hello, kind="job"):
    """Opens the link from the head of a job that joins."""

    job: str
    cluster: str  # Slurm's
    directory: str  # of its run, which no other has
    hosts: tuple[str, ...]
    group: str
    resources: tuple[str, ...]
    order: int = 0  # the number under which the cluster submitted it, if it did


class Ping(Hello, kind="ping"):
    """Ask whether the head is there."""


class Status(Hello, kind="status"):
    """Ask for the cluster's status, with the scheduler's load."""


@dataclass(frozen=True, kw_only=True)
class Down(Hello, kind="down"):
    """Stop the cluster."""

    reason: str = "stopped by `daskslurm down`"


@dataclass(frozen=True, kw_only=True)
class Hold(Hello, kind="hold"):
    """This process uses the cluster for as long as this connection is open."""

    process: str
    keep: bool = False  # The cluster is to outlive all of its holders.
    releases: bool = False  # The end of this connection counts as a `Release`.


@dataclass(frozen=True, kw_only=True)
class Release(Hello, kind="release"):
    """The process that started the cluster is done. Stop it once no other process holds it."""

    process: str


@dataclass(frozen=True, kw_only=True)
class Scale(Hello, kind="scale"):
    """Give a group this size."""

    scaling: ScaleRequest


@dataclass(frozen=True, kw_only=True)
class ExpectJob(Hello, kind="expect-job"):
    """The user has submitted this job to join the cluster."""

    job: str
    cluster: str  # Slurm's
    nodes: int
    group: str
    resources: tuple[str, ...]


class ListJobs(Hello, kind="jobs"):
    """Ask for the jobs and groups. Unlike `Status`, this does not wait for the scheduler."""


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
    """The scheduler's figures. They are None if it was not asked, or is busy."""

    workers: int | None = None
    memory_used: int | None = None
    memory_limit: int | None = None


@dataclass(frozen=True)
class Answer(Message, kind="answer"):
    """The head's answer to any request."""

    snapshot: Load = Load()
    restarts: int = 0
    lost: dict[str, str] = field(default_factory=dict)  # node -> cause
    usage: dict[str, Any] | None = None  # as in summary.json, so far
    stopping: bool = False
    jobs: tuple[JobRow, ...] = ()  # the live ones, the first job first
    groups: tuple[GroupRow, ...] = ()
    warnings: tuple[str, ...] = ()  # of the jobs that have joined
    refusal: str = ""  # why the request was not carried out
