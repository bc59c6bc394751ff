"""Messages between a cluster's head and the head of a job that has joined it.

The job also sends `Verify`, `DropWorkers`, `WorkerRestarted` and `Warn` of `roles`, and is sent `Verified`.
"""

from dataclasses import dataclass
from typing import Any

from daskslurm.node.interfaces import Interface
from daskslurm.plan.model import ClusterInfo
from daskslurm.protocol.message import Message
from daskslurm.protocol.roles import WorkerUsage
from daskslurm.rundir.records import Outcome

# Cluster to job


@dataclass(frozen=True)
class Welcome(Message, kind="welcome"):
    host: ClusterInfo
    networks: tuple[Interface, ...]  # the scheduler's ends of those that the job may use
    schedulers: dict[str, str]  # its contact address, by the address of each
    import_paths: tuple[str, ...]
    token: str
    by_auto: bool  # The cluster chose its own mode.


@dataclass(frozen=True)
class ClusterEnding(Message, kind="cluster-ending"):
    """This is what `daskslurm.ending()` returns in the first job."""

    value: bool


@dataclass(frozen=True)
class Dismiss(Message, kind="dismiss"):
    reason: str
    fix: str = ""  # only if the job is at fault


# Job to cluster


@dataclass(frozen=True)
class JobVerified(Message, kind="proven"):
    network: Interface  # the scheduler's end
    workers: int
    threads: int
    memory: int  # of all its workers; 0 is no limit
    transport: str
    warnings: tuple[str, ...]
    cores: int = 0  # that the job holds
    gpus: int = 0


@dataclass(frozen=True)
class Shrunk(Message, kind="shrunk"):
    """Some of the job's workers were retired, or lost with their node. This is what it still has."""

    nodes: int
    workers: int
    threads: int
    memory: int


@dataclass(frozen=True)
class TimeLeft(Message, kind="time-left"):
    length: float
    seconds_left: float | None
    must_leave: str = ""  # why, if that is not its time limit


@dataclass(frozen=True)
class JobUsage(Message, kind="job-figures"):
    usage: WorkerUsage


@dataclass(frozen=True)
class RequestDrain(Message, kind="leave"):
    """`daskslurm down` was given this job."""


@dataclass(frozen=True)
class JobStopping(Message, kind="quitting"):
    """The job's workers are about to stop. `JobStopped` follows."""

    cause: str
    fix: str
    preempted: bool = False


@dataclass(frozen=True)
class JobStopped(Message, kind="left"):
    outcome: Outcome
    fabric: dict[str, Any] | None  # as in summary.json
    alarms: tuple[str, ...]
