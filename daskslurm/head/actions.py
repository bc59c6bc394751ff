"""What the head can decide to do. `loop.Head` carries it out."""

from dataclasses import dataclass, field
from typing import Any

from daskslurm.head.state import ClusterState, HeadState, JoinedState, Stage
from daskslurm.plan.model import Role
from daskslurm.protocol.hellos import Answer
from daskslurm.protocol.message import Message
from daskslurm.protocol.submitter import ToSubmitter
from daskslurm.rundir.journal import Interval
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
    """Close the link to a job that has joined."""

    run: str


class CallCluster(Action):
    """Connect to the cluster that this job joins. `ClusterMessage` or `ClusterLost` follows within seconds."""


@dataclass(frozen=True)
class TellCluster(Action):
    message: Message


@dataclass(frozen=True)
class AnswerRequest(Action):
    connection: int
    answer: Answer


@dataclass(frozen=True)
class Say(Action):
    """Write lines to the job log."""

    lines: tuple[str, ...]


@dataclass(frozen=True)
class Store(Action):
    record: Record


@dataclass(frozen=True)
class StoreJournal(Action):
    intervals: tuple[Interval, ...]


class Prepare(Action):
    """Check the command and the scheduler file's place. `Prepared` follows."""


class ListLogs(Action):
    """See which nodes have made a log. `LogsListed` follows."""


@dataclass(frozen=True)
class FindUnmanaged(Action):
    """Ask Slurm whether it manages these nodes' GPUs. `UnmanagedFound` follows."""

    nodes: tuple[str, ...]


@dataclass(frozen=True)
class AskSlurm(Action):
    """Ask about the head's own job. `SlurmAnswered` follows within seconds."""

    about_sigterm: bool = False


class AskAboutCluster(Action):
    """Ask Slurm about the job of the cluster that this one has joined. `ClusterDescribed` follows within seconds."""


@dataclass(frozen=True)
class Publish(Action):
    """Write the scheduler file and the ready record. `Published` follows."""

    ready: Ready
    progress: Progress


@dataclass(frozen=True)
class Withdraw(Action):
    ready: Ready


@dataclass(frozen=True)
class SetEnding(Action):
    """Set what `daskslurm.ending()` returns."""

    value: bool
    spill: str  # the head's node's, if it has one yet


@dataclass(frozen=True)
class RunCommand(Action):
    """Start the user's command. `CommandEnded` follows."""

    role: Role
    scheduler: str
    ready: Ready
    spill: str


@dataclass(frozen=True)
class StartCommandEarly(Action):
    """Let the command's Python run these import statements, and wait for its `RunCommand`."""

    command: RunCommand
    statements: str


@dataclass(frozen=True)
class SignalCommand(Action):
    """Pass a signal on to the command, if it has a handler for it."""

    number: int


class StopCommand(Action):
    """Stop the command. `CommandStopped` follows within seconds, even if there is no command."""


@dataclass(frozen=True)
class Finish(Action):
    """Store the outcome and tell the launcher. This happens exactly once."""

    outcome: Outcome
    summary: dict[str, Any] | None
    lost_node: str = ""  # the root cause's host, if it could not send the end of its log


class Exit(Action):
    """End the head's loop."""


@dataclass
class Step:
    """The handling of one event: the state, the time, and the actions decided on so far."""

    state: HeadState
    now: float
    actions: list[Action] = field(default_factory=list)

    def do(self, action: Action) -> None:
        self.actions.append(action)

    def say(self, *lines: str) -> None:
        if lines:
            self.do(Say(lines))

    def warn(self, line: str) -> None:
        self.say(f"warning: {line}")

    def tell_scheduler(self, message: Message) -> None:
        self.do(Send(self.state.head, message))

    def enter(self, stage: Stage, awaited: set[str]) -> None:
        self.state.stage = stage
        self.state.stage_began = self.now
        self.state.awaited = awaited

    def ask_all(self, stage: Stage, message: Message) -> None:
        names = [node.name for node in self.state.members()]
        self.enter(stage, set(names))
        self.actions += [Send(name, message) for name in names]


class ClusterStep(Step):
    state: ClusterState


class JoinedStep(Step):
    state: JoinedState

    def tell_scheduler(self, message: Message) -> None:
        self.do(TellCluster(message))
