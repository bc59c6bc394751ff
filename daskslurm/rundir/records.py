"""The stored records. A field may be added with a default; any other change needs a new format and a migration."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, ClassVar, Protocol

FORMAT = 1


class Record(Protocol):
    FILE: ClassVar[str]


class Purpose(StrEnum):
    UP = "up"
    SURVEY = "survey"  # starts nothing
    BANDWIDTH = "bandwidth"


class Phase(StrEnum):
    """The phases of a run, in order. The values are stored, and also shown."""

    JOINING = "starting agents"
    CHECKING = "checking nodes"
    NETWORK = "testing the network"
    SCHEDULER = "starting the scheduler"
    WORKERS = "starting workers"
    PROVING = "proving connections"
    RUNNING = "running"
    STOPPING = "stopping"


@dataclass(frozen=True)
class Size:
    """A group's target size: a fixed number, or with `idle_after` a range in which it follows the work."""

    minimum: int
    maximum: int | None  # None is no limit
    in_workers: bool = False  # or else in nodes
    idle_after: float | None = None
    target_duration: float | None = None  # With None, Dask's config has it.


@dataclass(frozen=True)
class ScaleRequest:
    """A request for one group's size. It goes from `scale` or `adapt` to the head, and on to each submitted job."""

    size: Size = Size(0, 0)  # The files of some stored runs have none.
    group: str | None = None  # None is the first job's
    settings: dict[str, Any] = field(default_factory=dict)  # of the group's jobs


@dataclass(frozen=True)
class Contact:
    """Where the head listens."""

    FILE: ClassVar[str] = "contact.json"

    node: str
    addresses: tuple[str, ...]
    port: int
    step: str = ""  # the number of the Slurm step that it runs in


@dataclass(frozen=True)
class Membership:
    """The cluster that a job joins."""

    job: str
    run: str  # the path of its directory
    contact: Contact
    order: int = 0  # the number under which the cluster submitted this job, if it did


@dataclass(frozen=True)
class Request:
    """What was asked for, as resolved where `up` was typed."""

    FILE: ClassVar[str] = "request.json"

    job: str
    nodes: tuple[str, ...]
    settings: dict[str, Any]
    command: tuple[str, ...] = ()
    purpose: Purpose = Purpose.UP
    created: float = 0
    launcher: bool = False
    directory: str = "/"
    job_start: float | None = None
    job_end: float | None = None
    restarts: int = 0
    job_cpus: int | None = None
    node_memory: dict[str, int] = field(default_factory=dict)
    node_gpus: dict[str, int] = field(default_factory=dict)
    job_variables: dict[str, str] = field(default_factory=dict)
    login: str = ""
    node_cpus: dict[str, int] = field(default_factory=dict)  # where the job wants fewer threads than it holds
    node_fractions: dict[str, float] = field(default_factory=dict)  # of the memory, where Slurm does not track it
    nodes_without_gpus: tuple[str, ...] = ()  # Slurm manages none there
    shell_variables: dict[str, str] = field(default_factory=dict)  # Slurm's, as the launcher had them
    warnings: tuple[str, ...] = ()
    array_task: str = ""  # such as 30_1
    notebook_memory: dict[str, int] = field(default_factory=dict)  # what the caller of Cluster() holds, by its node
    link_template: str = ""  # distributed.dashboard.link
    group: str = ""  # empty in a release whose clusters cannot be joined
    joins: Membership | None = None
    scaling: tuple[ScaleRequest, ...] = ()  # from the start


class JobState(StrEnum):
    """The state of one job of a cluster. The values are stored, and also shown."""

    SUBMITTING = "submitting"
    QUEUED = "queued"
    JOINING = "joining"
    RUNNING = "running"
    DRAINING = "draining"
    ENDED = "ended"
    FAILED = "failed"


@dataclass(frozen=True)
class JobRow:
    job: str
    group: str
    state: str
    nodes: int
    hosts: tuple[str, ...] = ()
    workers: int = 0
    reason: str = ""  # why it waits, drains or has ended
    seconds_left: float | None = None
    cluster: str = ""  # Slurm's
    run: str = ""  # the path of its directory


@dataclass(frozen=True)
class Jobs:
    """Every job that has joined a cluster."""

    FILE: ClassVar[str] = "jobs.json"

    jobs: tuple[JobRow, ...] = ()


@dataclass(frozen=True)
class Progress:
    FILE: ClassVar[str] = "progress.json"

    phase: str
    nodes: int = 0
    expected_nodes: int = 0
    workers: int = 0
    expected_workers: int = 0
    mode: str = ""


@dataclass(frozen=True)
class Ready:
    FILE: ClassVar[str] = "ready.json"

    address: str
    scheduler_id: str
    scheduler_file: str
    head: str
    dashboard_port: int
    token: str = field(repr=False)
    transport: str
    seconds: float
    dashboard_path: str = "/status"
    login: str = ""
    link_template: str = ""  # the job's distributed.dashboard.link
    dashboard_tls: bool = False

    @property
    def host(self) -> str:
        return self.address.partition("://")[2].rpartition(":")[0]


@dataclass(frozen=True)
class Failure:
    host: str
    phase: str
    cause: str
    fix: str = ""
    status: int = 70
    consequence: bool = False  # may well be the effect of another failure
    time: float = 0
    tail: tuple[str, ...] = ()


@dataclass(frozen=True)
class Outcome:
    FILE: ClassVar[str] = "outcome.json"

    status: int
    reason: str
    finished: float = 0
    failures: tuple[Failure, ...] = ()
    notes: tuple[str, ...] = ()  # what may explain a failure
    lines: tuple[str, ...] = ()  # fabric and usage, for the job log
    requeue: bool = False


@dataclass(frozen=True)
class Submission:
    FILE: ClassVar[str] = "submission.json"

    created: float
    mode: str
    settings: dict[str, Any] | None = None  # as resolved where it was submitted


@dataclass(frozen=True)
class Notice:
    """Why the cluster will soon end, in words that follow "job 7". It is empty if no end is near."""

    FILE: ClassVar[str] = "notice.json"

    what: str = ""
    seconds: float | None = None  # from when this was written
    fix: str = ""


@dataclass(frozen=True)
class Claim:
    """The holder of a name: a job, or until there is one, the process that is starting it. It may have neither."""

    cluster: str = ""
    job: str = ""
    host: str = ""
    pid: int = 0


@dataclass(frozen=True)
class Pointer:
    """The run directory of a step, for tasks that have no launcher to tell them."""

    run: str
