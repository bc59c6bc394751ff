"""Messages of the two roles that an agent starts: the scheduler, and the process that holds the nannies."""

from dataclasses import dataclass, field
from enum import StrEnum

from daskslurm.plan.findings import Finding, Measurement, Probe
from daskslurm.protocol.hellos import Load
from daskslurm.protocol.message import Message
from daskslurm.rundir.journal import Interval

GPU_GRAPH_ADVICE = (
    "it cannot read a graph that holds GPU objects, as those of dask-cudf and of CuPy-backed arrays do; "
    "make GPU objects inside your tasks, or run the scheduler in a first job that has a GPU"
)


class ToScheduler(Message):
    """A message from the head, which the agent on its node passes on."""


class ToHead(Message):
    """A message from either role, which its agent passes on."""


class DeathCause(StrEnum):
    """Why a worker has died."""

    EXITED = "exited"
    CUT_OFF = "cut off"  # from the scheduler
    OVER_LIMIT = "over limit"  # Its nanny ended it.
    OUT_OF_MEMORY = "out of memory"  # The kernel ended it.
    SILENT = "silent"
    HOLDS_GPU = "holds GPU"


@dataclass(frozen=True)
class Death:
    cause: DeathCause
    exit_code: int = 0
    limit: float = 0  # the bytes or the seconds that it went beyond
    neighbour: str = ""  # the worker whose GPU memory it holds


@dataclass(frozen=True)
class Need:
    """The tasks that wait or run, and that need the same resources."""

    resources: tuple[str, ...]
    threads: int  # that would finish them in Dask's target duration
    stuck: bool = False  # No worker that takes tasks can run them.
    too_large: str = ""  # what one asks for, where workers have those resources, but none has that much


@dataclass(frozen=True)
class JobLoad:
    busy: bool = False
    held: int = 0  # the bytes of its results; at least 1 if it has any
    on_gpus: bool = False  # Some of them can go only to a GPU worker.
    resources: tuple[str, ...] = ()  # that its workers have


# Head to scheduler


@dataclass(frozen=True)
class Verify(ToScheduler, kind="verify"):
    probes: tuple[Probe, ...]
    job: str = ""  # one that joins
    outward: tuple[Probe, ...] = ()  # The scheduler picks their peers among the other jobs' workers.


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
class EnableScaling(ToScheduler, kind="elastic"):
    """Other jobs are to come. From now on, send `Demand`."""

    group: str  # the first job's
    host_has_gpu: bool  # the scheduler's


@dataclass(frozen=True)
class Admit(ToScheduler, kind="admit"):
    """Give the job's workers tasks. This also cancels a drain."""

    job: str


@dataclass(frozen=True)
class Drain(ToScheduler, kind="drain"):
    """Move the job's work to other workers. `Drained` follows, unless a later drain takes this one's place."""

    job: str
    number: int
    forced: bool  # Otherwise the job stays if it cannot hand everything over.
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


@dataclass(frozen=True)
class SetTargetDuration(ToScheduler, kind="set-target-duration"):
    """Ask for enough workers to finish the waiting tasks in about this time."""

    seconds: float


@dataclass(frozen=True)
class ExpectWorkers(ToScheduler, kind="expect-workers"):
    """Whether any group has a job or may get one, so that it is worth waiting for a first worker."""

    value: bool


@dataclass(frozen=True)
class JobSuspended(ToScheduler, kind="job-suspended"):
    """Slurm has suspended the job, or resumed it. Meanwhile its workers get no tasks, and are not taken for dead."""

    job: str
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
    """What the tasks need and what each job holds. It is sent when it changes."""

    needs: tuple[Need, ...] = ()
    jobs: dict[str, JobLoad] = field(default_factory=dict)  # the first job's is under ""
    resources: tuple[str, ...] = ()  # that Dask's config gives to every worker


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
class NoWorkers(ToHead, kind="starving"):
    """Whether tasks wait while there is no worker. It is sent when that changes."""

    starving: bool


@dataclass(frozen=True)
class SchedulerClosed(ToHead, kind="closed"):
    idle_for: float | None = None  # if that is why


@dataclass(frozen=True)
class Idling(ToHead, kind="idling"):
    """The idle time-out is near, or with None, no longer is."""

    seconds_left: float | None


@dataclass(frozen=True)
class Sampled(ToHead, kind="sampled"):
    """The totals since the last such message. It is sent often, since Slurm's SIGTERM leaves no time at the end."""

    totals: Interval


# Nannies to head


@dataclass(frozen=True)
class WorkerUsage(ToHead, kind="worker-figures"):
    """The figures of a node's workers, which are sent every few seconds."""

    cpu_seconds: float
    peak_memory: int  # of the worker that came nearest to its limit
    memory_limit: int
    node_memory: int = 0  # the most that all of the job's processes on the node were seen to hold

    @property
    def fullness(self) -> float:
        return self.peak_memory / (self.memory_limit or 1)


@dataclass(frozen=True)
class WorkersStarted(ToHead, kind="started"):
    spill: str


@dataclass(frozen=True)
class WorkerClosed(ToHead, kind="worker-closed"):
    """This worker was retired, and will not be restarted."""

    worker: str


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
class ExpectHeartbeats(Message, kind="watch-me"):
    """Heartbeats follow. A silence this long means that the role hangs."""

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
