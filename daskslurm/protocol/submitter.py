"""Messages between the head and whoever submits its further jobs. A job is named as sbatch names it: 7 or 7;name."""

from dataclasses import dataclass, field

from daskslurm.protocol.message import Message
from daskslurm.rundir.records import ScaleRequest
from daskslurm.slurm.job import SlurmJob
from daskslurm.slurm.limits import RefusalKind


class ToSubmitter(Message):
    pass


class FromSubmitter(Message):
    pass


# Head to submitter


@dataclass(frozen=True)
class Submit(ToSubmitter, kind="submit"):
    """Submit one job for this request. `Submitted` or `Refused` follows."""

    number: int
    request: ScaleRequest
    nodes: int
    most_seconds: float | None  # that the cluster has left


@dataclass(frozen=True)
class ViewQueue(ToSubmitter, kind="view-queue"):
    """Ask squeue about these jobs. `QueueViewed` follows."""

    jobs: tuple[str, ...]


@dataclass(frozen=True)
class Cancel(ToSubmitter, kind="cancel"):
    jobs: tuple[str, ...]


@dataclass(frozen=True)
class Adopt(ToSubmitter, kind="adopt"):
    """A user has submitted this job to join. Cancel it too if the cluster ends first."""

    job: str


@dataclass(frozen=True)
class Forget(ToSubmitter, kind="forget"):
    """The job has joined or ended, so it needs no scancel when the cluster ends."""

    job: str


# Submitter to head


@dataclass(frozen=True)
class Submitted(FromSubmitter, kind="submitted"):
    number: int
    job: str


@dataclass(frozen=True)
class Refused(FromSubmitter, kind="refused"):
    number: int
    cause: str
    fix: str
    kind_of_refusal: RefusalKind = RefusalKind.PERMANENT


@dataclass(frozen=True)
class QueueViewed(FromSubmitter, kind="queue-viewed"):
    """The jobs that were asked about. It is empty if Slurm did not answer."""

    jobs: dict[str, SlurmJob] = field(default_factory=dict)
    gone: dict[str, str] = field(default_factory=dict)  # job -> cause
