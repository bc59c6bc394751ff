"""What the head can decide to do. `loop.Head` does it."""

from dataclasses import dataclass, field
from typing import Any

from daskslurm.head.state import ClusterState, Stage
from daskslurm.plan.model import Role
from daskslurm.protocol.hellos import Answer
from daskslurm.protocol.message import Message
from daskslurm.protocol.submitter import ToSubmitter
from daskslurm.rundir.records import Outcome, Progress, Ready, Record


class Action:
    pass


@dataclass(frozen=True)
class Send(Action):
    node: str
    message: Message


@dataclass(frozen=True)
class TellLauncher(Action):
    message: Message


@dataclass(frozen=True)
class TellSubmitter(Action):
    message: ToSubmitter


@dataclass(frozen=True)
class TellJob(Action):
    run: str
    message: Message


@dataclass(frozen=True)
class DropLink(Action):
    """To a job."""

    run: str


class CallCluster(Action):
    """From a job that joins. Leads to `ClusterSaid` or `ClusterLost`, within seconds."""


@dataclass(frozen=True)
class TellCluster(Action):
    message: Message


@dataclass(frozen=True)
class AnswerVisitor(Action):
    visitor: int
    answer: Answer


@dataclass(frozen=True)
class Say(Action):
    """In the job log."""

    lines: tuple[str, ...]


@dataclass(frozen=True)
class Store(Action):
    record: Record


class Prepare(Action):
    """Leads to `Prepared`."""


class ListLogs(Action):
    """Leads to `LogsListed`."""


@dataclass(frozen=True)
class FindUnmanaged(Action):
    """Leads to `UnmanagedFound`."""

    nodes: tuple[str, ...]


@dataclass(frozen=True)
class AskSlurm(Action):
    """Leads to `SlurmAnswered`, within seconds."""

    job: str
    about_sigterm: bool = False


@dataclass(frozen=True)
class Publish(Action):
    """Leads to `Published`."""

    ready: Ready
    progress: Progress


@dataclass(frozen=True)
class Withdraw(Action):
    ready: Ready


@dataclass(frozen=True)
class SetEnding(Action):
    """What `daskslurm.ending()` returns."""

    value: bool
    spill: str  # the head's node's, if it has one yet


@dataclass(frozen=True)
class RunCommand(Action):
    """Leads to `CommandEnded`."""

    role: Role
    scheduler: str
    ready: Ready
    spill: str


@dataclass(frozen=True)
class SignalCommand(Action):
    """Only if it handles the signal."""

    number: int


class StopCommand(Action):
    """Leads to `CommandStopped`, within seconds, even if there is no command."""


@dataclass(frozen=True)
class Finish(Action):
    """Store the outcome and tell the launcher. Exactly once."""

    outcome: Outcome
    summary: dict[str, Any] | None
    lost_node: str = ""  # the root cause's host, if it could not send the end of its log


class Exit(Action):
    """The last action."""


@dataclass
class Step:
    """The handling of one event: the state, the time, and the actions decided on so far."""

    state: ClusterState
    now: float
    actions: list[Action] = field(default_factory=list)

    def do(self, action: Action) -> None:
        self.actions.append(action)

    def say(self, *lines: str) -> None:
        if lines:
            self.do(Say(lines))

    def tell_scheduler(self, message: Message) -> None:
        self.do(TellCluster(message) if self.state.request.joins else Send(self.state.head, message))

    def enter(self, stage: Stage, awaited: set[str]) -> None:
        self.state.stage, self.state.stage_began, self.state.awaited = stage, self.now, awaited

    def ask_all(self, stage: Stage, message: Message) -> None:
        names = [node.name for node in self.state.members()]
        self.enter(stage, set(names))
        self.actions += [Send(name, message) for name in names]
