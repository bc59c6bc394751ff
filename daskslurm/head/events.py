"""What can happen to the head."""

from dataclasses import dataclass

from daskslurm.errors import DaskSlurmError
from daskslurm.head.script import Script
from daskslurm.protocol.hellos import Hello, JobHello
from daskslurm.protocol.message import Message
from daskslurm.protocol.submitter import FromSubmitter
from daskslurm.slurm.job import SlurmJob


class Event:
    pass


class Began(Event):
    """The head has started. This is the first event."""


class Tick(Event):
    """Time has passed."""


class Resumed(Event):
    """The head's process did not run for a while. That time is left out of `now`."""


@dataclass(frozen=True)
class Signalled(Event):
    number: int


@dataclass(frozen=True)
class HeadFailed(Event):
    """An action could not be carried out."""

    error: DaskSlurmError


# From links


@dataclass(frozen=True)
class AgentLinked(Event):
    node: str
    protocol: int


@dataclass(frozen=True)
class AgentHeartbeat(Event):
    node: str
    on_workers_network: bool = False


@dataclass(frozen=True)
class AgentMessage(Event):
    node: str
    message: Message


@dataclass(frozen=True)
class AgentDisconnected(Event):
    node: str


@dataclass(frozen=True)
class LauncherLinked(Event):
    protocol: int


@dataclass(frozen=True)
class LauncherMessage(Event):
    message: Message


class LauncherDied(Event):
    pass


@dataclass(frozen=True)
class JobLinked(Event):
    hello: JobHello


@dataclass(frozen=True)
class JobMessage(Event):
    run: str
    message: Message


@dataclass(frozen=True)
class JobDisconnected(Event):
    run: str


@dataclass(frozen=True)
class ClusterMessage(Event):
    message: Message


@dataclass(frozen=True)
class ClusterLost(Event):
    how: str


@dataclass(frozen=True)
class SubmitterMessage(Event):
    message: FromSubmitter


@dataclass(frozen=True)
class Requested(Event):
    connection: int
    hello: Hello


@dataclass(frozen=True)
class HoldEnded(Event):
    """The connection of a `Hold` has closed."""

    connection: int


# The results of actions


@dataclass(frozen=True)
class Prepared(Event):
    script: Script
    scheduler_file: str


@dataclass(frozen=True)
class LogsListed(Event):
    nodes: frozenset[str]


@dataclass(frozen=True)
class UnmanagedFound(Event):
    """Slurm manages no GPUs on these nodes."""

    nodes: frozenset[str]


class Published(Event):
    pass


@dataclass(frozen=True)
class SlurmAnswered(Event):
    job: SlurmJob | None  # None if Slurm cannot be asked, or is busy
    about_sigterm: bool = False


@dataclass(frozen=True)
class ClusterDescribed(Event):
    job: SlurmJob | None  # None if the cluster's head is in no job, or Slurm has not answered


@dataclass(frozen=True)
class CommandMeasured(Event):
    memory: int


@dataclass(frozen=True)
class CommandEnded(Event):
    code: int  # negative for a signal
    out_of_memory: bool = False


@dataclass(frozen=True)
class CommandStopped(Event):
    ignored_sigterm: bool = False
