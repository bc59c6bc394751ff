"""What the head knows of its groups, and of every job but its own."""

from dataclasses import dataclass, field
from typing import Any

from daskslurm.node.interfaces import Interface
from daskslurm.plan.scaling import Capacity
from daskslurm.protocol.member import Left
from daskslurm.protocol.roles import Demand, WorkerUsage
from daskslurm.rundir.records import JobState, Size


@dataclass
class Group:
    name: str
    resources: tuple[str, ...]
    size: Size | None = None  # None until one is asked for
    settings: dict[str, Any] = field(default_factory=dict)  # of the jobs to submit
    like_first: bool = False
    has_gpus: bool = False
    new_job: Capacity = Capacity()  # a guess, until one has joined
    wait: float = 0  # from sbatch to the first task, for the latest job
    missing: int = 0  # jobs, at the last decision
    submit_at: float = 0  # not before
    refusals: int = 0  # in a row, for a limit that may pass
    limit: str = ""  # the latest of those
    failed_joins: int = 0  # in a row
    early_deaths: int = 0  # likewise
    pause: tuple[str, str] | None = None  # the cause and the fix

    @property
    def adapts(self) -> bool:
        return bool(self.size and self.size.idle_after is not None)


@dataclass(eq=False)
class Job:
    group: str
    state: JobState
    nodes: int
    needed_at: float
    order: int = 0  # the number under which it was submitted; 0 if it came by itself
    name: str = ""  # as sbatch gave it
    id: str = ""
    cluster: str = ""
    run: str = ""  # its directory, which also names its link
    hosts: tuple[str, ...] = ()
    capacity: Capacity | None = None  # once it is proven
    counted: bool = True  # towards its group's size
    reason: str = ""
    submitted_at: float = 0
    started_at: float | None = None
    admitted_at: float | None = None
    heard_at: float = 0
    ended_at: float | None = None
    length: float = 0
    ends_at: float | None = None
    must_leave: str = ""
    leave_by: float | None = None  # if sooner than its end
    drain: int = 0  # the number of the latest
    forced: bool = False
    stays_until: float = 0
    usage: WorkerUsage | None = None
    left: Left | None = None

    @property
    def is_unlinked(self) -> bool:
        return self.state in (JobState.SUBMITTING, JobState.QUEUED)

    @property
    def is_live(self) -> bool:
        return self.ended_at is None


@dataclass
class Elastic:
    groups: dict[str, Group] = field(default_factory=dict)  # empty until other jobs are to come
    live: dict[Job, None] = field(default_factory=dict)  # oldest first
    orders: dict[int, Job] = field(default_factory=dict)
    by_id: dict[str, Job] = field(default_factory=dict)  # those that the scheduler may know
    links: dict[str, Job] = field(default_factory=dict)  # by run, until the link ends
    history: list[Job] = field(default_factory=list)  # all that have linked
    numbers: int = 0  # of orders and drains
    submitting: Job | None = None
    view_at: float | None = 0  # when to look at the queue; None while Slurm is being asked
    view_pause: float = 0
    demand: Demand = Demand()
    stuck_since: dict[tuple[str, ...], float] = field(default_factory=dict)  # by the resources that are needed
    network: Interface | None = None  # the scheduler's end of the one that the workers use
    keeps_open: bool = False
    closed: bool = False  # the command has shut the scheduler down, and goes on
    warnings: dict[str, None] = field(default_factory=dict)
    store_at: float = 0
    unstored: bool = False

    def next_number(self) -> int:
        self.numbers += 1
        return self.numbers

    def jobs_of(self, group: Group) -> list[Job]:
        return [job for job in self.live if job.group == group.name]
