"""Messages of the two roles that an agent starts: the scheduler, and the process that holds the nannies."""

from dataclasses import dataclass, field
from enum import StrEnum

from daskslurm.plan.findings import Finding, Measurement, Probe
from daskslurm.plan.scaling import JobLoad, Need
from daskslurm.protocol.hellos import Load
from daskslurm.protocol.message import Message


class ToScheduler(Message):
    """From the head, through its node's agent."""


class ToHead(Message):
    """From either role, through its agent."""


class Fate(StrEnum):
    """Why a worker is gone."""

    EXITED = "exited"
    CUT_OFF = "cut off"  # from the scheduler
    OVER_LIMIT = "over limit"  # its nanny ended it
    OUT_OF_MEMORY = "out of memory"  # the kernel ended it
    SILENT = "silent"
    HOLDS_GPU = "holds GPU"


@dataclass(frozen=True)
class Death:
    fate: Fate
    exit_code: int = 0
    limit: float = 0  # the bytes or the seconds that it went beyond
    neighbour: str = ""  # the worker whose GPU memory it holds


# Head to scheduler


@dataclass(frozen=True)
class Verify(ToScheduler, kind="verify"):
    probes: tuple[Probe, ...]
    job: str = ""  # one that joins
    outward: tuple[Probe, ...] = ()  # of these, the scheduler picks the peers among the other jobs' workers


@dataclass(frozen=True)
class Measure(ToScheduler, kind="measure"):
    links: tuple[Measurement, ...]


@dataclass(frozen=True)
class Serve(ToScheduler, kind="serve"):
    """The cluster is ready."""

    may_idle_out: bool
    idle_timeout: float | None  # None leaves it to Dask's config
    grace: float  # how long ahead of it to say `Idling`


@dataclass(frozen=True)
class DropWorkers(ToScheduler, kind="drop"):
    workers: tuple[str, ...]


@dataclass(frozen=True)
class ReportLoad(ToScheduler, kind="report-load"):
    question: int


@dataclass(frozen=True)
class Elastic(ToScheduler, kind="elastic"):
    """Other jobs are to come. From now on, send `Demand`."""

    group: str  # the first job's
    cuda: bool  # its workers are dask-cuda's


@dataclass(frozen=True)
class Admit(ToScheduler, kind="admit"):
    """Give the job's workers tasks. It also calls a drain off."""

    job: str


@dataclass(frozen=True)
class Drain(ToScheduler, kind="drain"):
    """Leads to `Drained`. A later one for the same job takes its place."""

    job: str
    number: int
    forced: bool  # or else the job stays if it cannot hand everything over
    seconds: float | None = None
    at_time_limit: bool = False


@dataclass(frozen=True)
class DropJob(ToScheduler, kind="drop-job"):
    job: str


@dataclass(frozen=True)
class FailWaiting(ToScheduler, kind="fail-waiting"):
    """No worker will come for the tasks that need these resources, and that no worker here can run."""

    resources: tuple[str, ...]
    cause: str
    fix: str


@dataclass(frozen=True)
class WarnClients(ToScheduler, kind="warn-clients"):
    line: str


@dataclass(frozen=True)
class KeepOpen(ToScheduler, kind="keep-open"):
    """Stop the clock of the idle time-out, or let it go on."""

    value: bool


# Head to nannies


@dataclass(frozen=True)
class StartWorkers(Message, kind="start-workers"):
    scheduler: str


# Scheduler to head


@dataclass(frozen=True)
class Listening(ToHead, kind="listening"):
    id: str
    address: str
    fast_address: str
    dashboard_port: int
    dashboard_path: str
    dashboard_tls: bool = False
    addresses: dict[str, str] = field(default_factory=dict)  # for workers, by each address that it listens on


@dataclass(frozen=True)
class Verified(ToHead, kind="verified"):
    findings: tuple[Finding, ...]
    job: str = ""
    outward: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class Demand(ToHead, kind="demand"):
    """Sent when it changes."""

    needs: tuple[Need, ...] = ()
    jobs: dict[str, JobLoad] = field(default_factory=dict)  # the first job's is under ""


@dataclass(frozen=True)
class Drained(ToHead, kind="drained"):
    job: str
    number: int
    obstacle: str = ""  # why it stays, and takes tasks again
    loss: str = ""  # what there was no time or room for


@dataclass(frozen=True)
class Measured(ToHead, kind="measured"):
    links: tuple[Measurement, ...]


@dataclass(frozen=True)
class LoadReported(ToHead, kind="load"):
    question: int
    load: Load


@dataclass(frozen=True)
class Starving(ToHead, kind="starving"):
    """Whether tasks wait while there is no worker. Sent when that changes."""

    starving: bool


@dataclass(frozen=True)
class SchedulerClosed(ToHead, kind="closed"):
    idle_for: float | None = None  # if that is why


@dataclass(frozen=True)
class Idling(ToHead, kind="idling"):
    """The idle time-out is near, or with None, no longer is."""

    seconds_left: float | None


@dataclass(frozen=True)
class SchedulerUsage(ToHead, kind="scheduler-figures"):
    """Sent as it changes, since Slurm's SIGTERM leaves no time for a last word."""

    spilled: float
    gpu_use: float | None
    peak_memory: int
    tasks: int
    clients: int


# Nannies to head


@dataclass(frozen=True)
class WorkerUsage(ToHead, kind="worker-figures"):
    """Sent every few seconds."""

    cpu_seconds: float
    peak_memory: int  # of the worker that came nearest to its limit
    memory_limit: int

    @property
    def fullness(self) -> float:
        return self.peak_memory / (self.memory_limit or 1)


@dataclass(frozen=True)
class WorkersStarted(ToHead, kind="started"):
    spill: str


@dataclass(frozen=True)
class NanniesClosed(ToHead, kind="nannies-closed"):
    """This node will start no more workers."""


# Either role to head


@dataclass(frozen=True)
class WorkerRestarted(ToHead, kind="restarted"):
    worker: str
    death: Death
    tasks: tuple[str, ...] = ()  # those that Dask counts the death against


@dataclass(frozen=True)
class Warn(ToHead, kind="warning"):
    line: str


# Agent to either role


@dataclass(frozen=True)
class StopRole(Message, kind="stop-role"):
    pass


# Either role, or its fork server, to the agent


@dataclass(frozen=True)
class Forked(Message, kind="forked"):
    pass


@dataclass(frozen=True)
class WatchMe(Message, kind="watch-me"):
    """Beats follow. A silence this long means that the role stands still."""

    timeout: float


@dataclass(frozen=True)
class RoleFailed(Message, kind="role-failed"):
    cause: str
    fix: str
    status: int


@dataclass(frozen=True)
class WorkerGivenUp(Message, kind="given-up"):
    """A worker has died as it started, or else `times` times within `window` seconds."""

    death: Death
    times: int = 0
    window: float = 0


@dataclass(frozen=True)
class Exited(Message, kind="exited"):
    code: int
