"""What can happen to the head."""

from dataclasses import dataclass

from daskslurm.errors import DaskSlurmError
from daskslurm.head.script import Script
from daskslurm.protocol.hellos import Hello, JobHello
from daskslurm.protocol.message import Message
from daskslurm.protocol.submitter import FromSubmitter
from daskslurm.slurm.job import JobView


class Event:
    pass


class Began(Event):
    """The first event."""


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
class AgentBeat(Event):
    node: str
    on_workers_network: bool = False


@dataclass(frozen=True)
class AgentSaid(Event):
    node: str
    message: Message


@dataclass(frozen=True)
class AgentHungUp(Event):
    node: str


@dataclass(frozen=True)
class LauncherLinked(Event):
    protocol: int


@dataclass(frozen=True)
class LauncherSaid(Event):
    message: Message


class LauncherDied(Event):
    pass


@dataclass(frozen=True)
class JobLinked(Event):
    hello: JobHello


@dataclass(frozen=True)
class JobSaid(Event):
    run: str
    message: Message


@dataclass(frozen=True)
class JobHungUp(Event):
    run: str


@dataclass(frozen=True)
class ClusterSaid(Event):
    message: Message


@dataclass(frozen=True)
class ClusterLost(Event):
    how: str


@dataclass(frozen=True)
class SubmitterSaid(Event):
    message: FromSubmitter


@dataclass(frozen=True)
class Visited(Event):
    visitor: int
    hello: Hello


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
    """The nodes on which Slurm manages no GPUs."""

    nodes: frozenset[str]


class Published(Event):
    pass


@dataclass(frozen=True)
class SlurmAnswered(Event):
    job: str
    view: JobView | None  # None if it cannot be asked, or is busy
    about_sigterm: bool = False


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
