"""Messages between a cluster's head and the head of a job that has joined it.

The job also sends `Verify`, `DropWorkers`, `WorkerRestarted` and `Warn` of `roles`, and is sent `Verified`.
"""

from dataclasses import dataclass
from typing import Any

from daskslurm.node.interfaces import Interface
from daskslurm.plan.model import Host
from daskslurm.protocol.message import Message
from daskslurm.protocol.roles import WorkerUsage
from daskslurm.rundir.records import Outcome

# Cluster to job


@dataclass(frozen=True)
class Welcome(Message, kind="welcome"):
    host: Host
    networks: tuple[Interface, ...]  # the scheduler's ends of those that the job may use
    schedulers: dict[str, str]  # its contact address, by the address of each
    import_paths: tuple[str, ...]
    token: str
    by_auto: bool  # the cluster chose its own mode


@dataclass(frozen=True)
class ClusterEnding(Message, kind="cluster-ending"):
    """What `daskslurm.ending()` returns in the first job."""

    value: bool


@dataclass(frozen=True)
class Dismiss(Message, kind="dismiss"):
    reason: str
    fix: str = ""  # only if the job is at fault


# Job to cluster


@dataclass(frozen=True)
class Proven(Message, kind="proven"):
    network: Interface  # the scheduler's end
    workers: int
    threads: int
    memory: int  # of all its workers; 0 is no limit
    transport: str
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Clock(Message, kind="clock"):
    length: float
    seconds_left: float | None
    must_leave: str = ""  # why, if that is not its time limit


@dataclass(frozen=True)
class JobUsage(Message, kind="job-figures"):
    usage: WorkerUsage


@dataclass(frozen=True)
class Leave(Message, kind="leave"):
    """`daskslurm down` was given this job."""


@dataclass(frozen=True)
class Quitting(Message, kind="quitting"):
    """Its workers are about to stop. `Left` follows."""

    cause: str
    fix: str
    preempted: bool = False


@dataclass(frozen=True)
class Left(Message, kind="left"):
    outcome: Outcome
    fabric: dict[str, Any] | None  # as in summary.json
    alarms: tuple[str, ...]
