"""What a cluster's head knows of its groups and of its further jobs."""

import math
from dataclasses import dataclass, field

from daskslurm.head.limit import TimeLimit
from daskslurm.node.interfaces import Interface
from daskslurm.protocol.member import JobStopped
from daskslurm.protocol.roles import Demand, Drain, WorkerUsage
from daskslurm.rundir.records import JobState, ScaleRequest, Size


@dataclass(frozen=True)
class Capacity:
    nodes: int = 0
    workers: int = 0
    threads: int = 0
    memory: float = 0  # for results

    def __add__(self, other: "Capacity") -> "Capacity":
        return Capacity(
            self.nodes + other.nodes,
            self.workers + other.workers,
            self.threads + other.threads,
            self.memory + other.memory,
        )


@dataclass(frozen=True)
class Pause:
    """Why a group submits no more jobs."""

    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.cause}; {self.fix}"


@dataclass
class Group:
    name: str
    resources: tuple[str, ...]
    request: ScaleRequest | None = None  # the latest
    has_gpus: bool = False
    new_job: Capacity = Capacity()  # a guess, until one has joined
    queue_wait: float = 0  # from sbatch to the first task, for the latest job
    missing: int = 0  # jobs, at the last decision
    submit_at: float = 0  # at the earliest
    refusals: int = 0  # in a row, for a limit or an outage
    site_limit: str = ""  # the latest of those
    queue_reasons: frozenset[str] = frozenset()  # that the user was last told of
    failed_joins: int = 0  # in a row
    early_deaths: int = 0  # in a row
    pause: Pause | None = None
    requested_at: float = 0
    lapsed: bool = False  # It was idle as a job neared its time limit, and submits none until it has work.

    @property
    def size(self) -> Size | None:
        return self.request.size if self.request else None

    @property
    def adapts(self) -> bool:
        return bool(self.size and self.size.idle_after is not None)


@dataclass(eq=False)
class Job:
    """A further job, from its submission or its first message to its end."""

    group: str
    state: JobState
    nodes: int
    needed_at: float  # when it last had a task, or was part of the target size
    number: int = 0  # under which the cluster submitted it; 0 if a user did
    id: str = ""
    cluster: str = ""  # Slurm's
    run: str = ""  # its directory, which also names its link
    hosts: tuple[str, ...] = ()
    capacity: Capacity | None = None  # once it is proven
    admitted_threads: int = 0
    cores: int = 0  # that it holds, once it is proven
    gpus: int = 0
    counted: bool = True  # towards its group's size
    reason: str = ""  # why it waits, stays, drains or has ended

    submitted_at: float = 0
    started_at: float | None = None
    admitted_at: float | None = None
    heard_at: float = 0
    reason_since: float = 0  # while it is queued
    suspended_since: float | None = None
    ended_at: float | None = None
    limit: TimeLimit = field(default_factory=TimeLimit)

    must_leave: str = ""  # why, if that is not its time limit
    leave_by: float = math.inf
    drain: Drain | None = None  # the one under way
    stays_until: float = 0  # after it could not hand its data over

    usage: WorkerUsage | None = None
    left: JobStopped | None = None

    @property
    def full_id(self) -> str:
        """The id as sbatch prints it."""
        return f"{self.id};{self.cluster}" if self.cluster else self.id

    @property
    def is_queued(self) -> bool:
        """Whether it is being submitted, or has yet to connect to the cluster."""
        return self.state in (JobState.SUBMITTING, JobState.QUEUED)

    @property
    def is_live(self) -> bool:
        return self.ended_at is None

    def held_for(self, now: float) -> float:
        return 0 if self.started_at is None else (now if self.ended_at is None else self.ended_at) - self.started_at

    @property
    def is_forced_out(self) -> bool:
        return bool(self.drain and self.drain.forced)


@dataclass
class Autoscale:
    groups: dict[str, Group] = field(default_factory=dict)  # empty until scaling is enabled
    live: dict[Job, None] = field(default_factory=dict)  # oldest first
    by_number: dict[int, Job] = field(default_factory=dict)
    by_id: dict[str, Job] = field(default_factory=dict)  # those that the scheduler may know
    links: dict[str, Job] = field(default_factory=dict)  # by run, until the link ends
    history: list[Job] = field(default_factory=list)  # all that have connected
    last_number: int = 0  # of a submission or a drain
    submitting: bool = False
    poll_at: float | None = 0  # when to run squeue; None while it runs
    polled_at: float = 0
    poll_interval: float = 0
    demand: Demand = Demand()
    stuck_since: dict[tuple[str, ...], float] = field(default_factory=dict)  # by the resources that are needed
    network: Interface | None = None  # the scheduler's end of the one that the workers use
    keeps_open: bool = False  # The idle time-out does not count.
    expects_workers: bool = False
    closed: bool = False  # The command has shut the scheduler down, and goes on.
    warnings: dict[str, None] = field(default_factory=dict)
    store_at: float = 0
    unstored: bool = False

    def next_number(self) -> int:
        self.last_number += 1
        return self.last_number

    def jobs_of(self, group: Group) -> list[Job]:
        return [job for job in self.live if job.group == group.name]
