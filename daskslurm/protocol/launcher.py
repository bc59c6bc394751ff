"""Messages between the launcher and the head."""

from dataclasses import dataclass

from daskslurm.protocol.message import Message
from daskslurm.rundir.records import Outcome
from daskslurm.slurm.job import JobView
from daskslurm.slurm.step import TaskEnd

# Launcher to head


@dataclass(frozen=True)
class LauncherSignalled(Message, kind="signal"):
    number: int


@dataclass(frozen=True)
class TasksEnded(Message, kind="ended"):
    """srun has said that these nodes' agents ended badly."""

    nodes: tuple[str, ...]
    end: TaskEnd


@dataclass(frozen=True)
class OutputWritten(Message, kind="output-written"):
    """The answer to `Leaving`: nothing holds srun's output up."""


@dataclass(frozen=True)
class JobViewed(Message, kind="job-viewed"):
    question: int
    view: JobView | None


# Head to launcher


@dataclass(frozen=True)
class ViewJob(Message, kind="view-job"):
    """Ask Slurm about the job's clock. Leads to `JobViewed`."""

    question: int
    job: str
    deadline: float


@dataclass(frozen=True)
class Stopping(Message, kind="stopping"):
    """The outcome follows shortly."""


@dataclass(frozen=True)
class Finished(Message, kind="outcome"):
    """The head closes the link once all nodes have cleaned up and the records are written."""

    outcome: Outcome


@dataclass(frozen=True)
class Leaving(Message, kind="leaving"):
    """The head's task ends on the answer. A minute after its last task, srun drops what it has not written."""
