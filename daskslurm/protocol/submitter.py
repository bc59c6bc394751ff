"""Messages between the head and whoever submits its further jobs. A job is named as sbatch names it: 7 or 7;name."""

from dataclasses import dataclass, field
from typing import Any

from daskslurm.protocol.message import Message


class ToSubmitter(Message):
    pass


class FromSubmitter(Message):
    pass


# Head to submitter


@dataclass(frozen=True)
class Submit(ToSubmitter, kind="submit"):
    """Leads to `Submitted` or `Refused`."""

    number: int
    group: str
    settings: dict[str, Any]
    nodes: int
    like_first: bool  # shaped like the first job
    most_seconds: float | None  # that the cluster has left


@dataclass(frozen=True)
class ViewQueue(ToSubmitter, kind="view-queue"):
    """Leads to `QueueViewed`."""

    jobs: tuple[str, ...]


@dataclass(frozen=True)
class Cancel(ToSubmitter, kind="cancel"):
    jobs: tuple[str, ...]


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
    passes: bool = False  # a limit on the number of jobs, or a busy controller


@dataclass(frozen=True)
class Waiting:
    pending: bool
    reason: str


@dataclass(frozen=True)
class QueueViewed(FromSubmitter, kind="queue-viewed"):
    """Empty if Slurm did not answer."""

    jobs: dict[str, Waiting] = field(default_factory=dict)
    gone: dict[str, str] = field(default_factory=dict)  # job -> cause
