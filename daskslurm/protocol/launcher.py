"""Messages between the launcher and the head."""

from dataclasses import dataclass

from daskslurm.protocol.message import Message
from daskslurm.rundir.records import Outcome
from daskslurm.slurm.job import SlurmJob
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
    """Nothing holds srun's output up. This answers `HeadExiting`."""


@dataclass(frozen=True)
class JobDescribed(Message, kind="job-viewed"):
    question: int
    job: SlurmJob | None


# Head to launcher


@dataclass(frozen=True)
class DescribeJob(Message, kind="view-job"):
    """Ask Slurm about the job's time limit. `JobDescribed` follows."""

    question: int
    job: str
    timeout: float


@dataclass(frozen=True)
class Stopping(Message, kind="stopping"):
    """The outcome follows shortly."""


@dataclass(frozen=True)
class Finished(Message, kind="outcome"):
    """The run has its outcome. The head closes the link once all nodes have cleaned up and the records are written."""

    outcome: Outcome


@dataclass(frozen=True)
class HeadExiting(Message, kind="leaving"):
    """The head's task will end once this is answered. A minute later, srun drops what it has not written."""
