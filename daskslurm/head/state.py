"""All that a head knows. Only `step.on_event` changes it. Times are seconds in which the head has run."""

import math
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto

from daskslurm.head.autoscale.state import Autoscale
from daskslurm.head.limit import TimeLimit
from daskslurm.head.script import Script
from daskslurm.node.facts import NodeFacts
from daskslurm.plan.findings import Finding, Measurement
from daskslurm.plan.model import NodePlan, Plan, Refusal, WorkerShape
from daskslurm.plan.network import Network
from daskslurm.plan.proof import Proof
from daskslurm.protocol.agent import Stopped
from daskslurm.protocol.hellos import Hold
from daskslurm.protocol.member import Welcome
from daskslurm.protocol.roles import Listening, WorkerUsage
from daskslurm.rundir.journal import Interval, TaskTotals, merge
from daskslurm.rundir.records import Failure, Notice, Phase, Progress, Ready, Request
from daskslurm.settings.options import Settings


class Stage(Enum):
    """What the head waits for, in order."""

    PREPARING = auto()  # the checks of the scheduler file's place and of the command
    CONNECTING = auto()  # in a job that joins, the cluster's welcome
    GATHERING = auto()  # every node's facts
    CHECKING = auto()  # Slurm's answer about GPUs that it has not granted
    PROBING = auto()  # every node's try of a network
    STARTING_SCHEDULER = auto()
    STARTING_WORKERS = auto()
    PROVING = auto()
    ABANDONING_PLAN = auto()  # every node, after a plan has failed its proof
    MEASURING = auto()  # only for `doctor --bandwidth`
    PUBLISHING = auto()  # the scheduler file
    RUNNING = auto()
    STOPPING_COMMAND = auto()
    STOPPING_NODES = auto()
    CLEANING_UP = auto()
    DONE = auto()


_PHASES = {
    Stage.PREPARING: Phase.JOINING,
    Stage.CONNECTING: Phase.JOINING,
    Stage.GATHERING: Phase.JOINING,
    Stage.CHECKING: Phase.CHECKING,
    Stage.PROBING: Phase.NETWORK,
    Stage.STARTING_SCHEDULER: Phase.SCHEDULER,
    Stage.STARTING_WORKERS: Phase.WORKERS,
    **dict.fromkeys([Stage.PROVING, Stage.ABANDONING_PLAN, Stage.MEASURING, Stage.PUBLISHING], Phase.PROVING),
    Stage.RUNNING: Phase.RUNNING,
    **dict.fromkeys([Stage.STOPPING_COMMAND, Stage.STOPPING_NODES, Stage.CLEANING_UP, Stage.DONE], Phase.STOPPING),
}


@dataclass
class Node:
    """One node of the head's own job."""

    name: str
    linked: bool = False
    heard_at: float = 0
    heard_on_network_at: float | None = None  # on the workers' network
    lost_at: float | None = None  # when its agent died or fell silent
    signal: tuple[int, float] | None = None  # a stop signal and its time, while the rest of the job may get one too
    facts: NodeFacts | None = None
    network_problem: str = ""
    spill: str = ""  # known once its workers have started
    closed_workers: set[str] = field(default_factory=set)
    usage: WorkerUsage | None = None
    reached_at: float | None = None  # when it was first heard after it was told to stop
    stopped: Stopped | None = None


@dataclass
class Startup:
    """What the stages before `RUNNING` pass on to each other."""

    script: Script = Script()
    scheduler_file: str = ""
    import_fingerprints: dict[str, str] = field(default_factory=dict)
    logs_seen: frozenset[str] = frozenset()  # the nodes that have made a log
    logs_listed_at: float = 0
    network_refusals: list[Refusal] = field(default_factory=list)
    proving: tuple[str, ...] = ()  # the nodes that the proof under way covers
    findings: tuple[Finding, ...] = ()
    outward: tuple[Finding, ...] = ()  # of calls to the workers of other jobs
    proof: Proof = field(default_factory=Proof)
    measured: tuple[Measurement, ...] = ()


@dataclass(frozen=True)
class Ending:
    """An end of the run that is nobody's failure."""

    status: int
    reason: str
    preempted: bool = False


@dataclass
class Shutdown:
    """Why the run stops. The first ending stands, and failures that come just after the first are weighed with it."""

    ending: Ending | None = None
    failures: list[Failure] = field(default_factory=list)
    decided_at: float | None = None
    signalled_at: float | None = None  # when the job last got a stop signal
    asking_slurm: bool = False  # SIGTERM came before any root cause, and Slurm is being asked why.
    served_until: float = 0
    lines: list[str] = field(default_factory=list)  # for the job log
    notes: list[str] = field(default_factory=list)

    @property
    def decided(self) -> bool:
        return self.decided_at is not None


@dataclass
class HeadState:
    """What every head has, since each starts, watches and stops its own nodes."""

    request: Request
    settings: Settings
    head: str
    token: str
    age: float  # of the request, when the head began
    nodes: dict[str, Node]  # the head's first
    awaited: set[str]  # The stage ends when no node is left in it.
    limit: TimeLimit | None  # None for a head that runs in no job
    stage: Stage = Stage.PREPARING
    stage_began: float = 0
    left_out: dict[str, str] = field(default_factory=dict)  # node -> cause
    startup: Startup = field(default_factory=Startup)
    networks: list[Network] = field(default_factory=list)  # the one being tried or in use, and those left to try
    plan: Plan | None = None
    ready_at: float | None = None
    stored_progress: Progress | None = None
    warnings: list[str] = field(default_factory=list)
    restarts: Counter[str] = field(default_factory=Counter)  # of workers, by cause
    memory_deaths: dict[str, None] = field(default_factory=dict)  # lines that are shown only if the run fails
    shutdown: Shutdown = field(default_factory=Shutdown)

    @property
    def ends_at(self) -> float:
        return self.limit.ends_at if self.limit else math.inf

    @property
    def phase(self) -> Phase:
        return _PHASES[self.stage]

    @property
    def starting(self) -> bool:
        return self.phase not in (Phase.RUNNING, Phase.STOPPING)

    @property
    def stopping(self) -> bool:
        return self.phase is Phase.STOPPING

    def arrived(self, stage: Stage, node: str) -> None:
        if self.stage is stage:
            self.awaited.discard(node)

    def is_member(self, name: str) -> bool:
        return name in self.nodes and name not in self.left_out

    def members(self) -> list[Node]:
        return [node for node in self.nodes.values() if node.name not in self.left_out]

    def facts(self) -> list[NodeFacts]:
        return [node.facts for node in self.members() if node.facts]

    def held(self) -> tuple[int, int]:
        """Return the cores and the GPUs of the head's own job, with those of nodes that it has gone on without."""
        facts = [node.facts for node in self.nodes.values() if node.facts and self.settings.scheduler != "here"]
        return sum(one.cpus for one in facts), sum(one.granted_gpus for one in facts)

    def planned(self) -> list[NodePlan]:
        return [node for node in self.plan.nodes.values() if self.is_member(node.name)] if self.plan else []

    def open_workers(self) -> list[list[WorkerShape]]:
        """Return the workers that have not been retired, for each node that has any."""
        by_node = [
            [worker for worker in node.workers if worker.name not in self.nodes[node.name].closed_workers]
            for node in self.planned()
        ]
        return [workers for workers in by_node if workers]

    def progress(self) -> Progress:
        planned = self.planned()
        return Progress(
            phase=self.phase,
            nodes=len(self.facts()),
            expected_nodes=len(self.nodes) - len(self.left_out),
            workers=sum(len(node.workers) for node in planned if self.nodes[node.name].spill),
            expected_workers=sum(len(node.workers) for node in planned),
            mode=self.plan.shared.mode if self.plan else self.settings.mode,
        )


@dataclass
class CommandState:
    status: int | None = None  # None until it has ended
    out_of_memory: bool = False
    peak_memory: int = 0
    signalled_at: dict[int, float] = field(default_factory=dict)  # when it last got each warning signal


@dataclass(frozen=True)
class LoadQuery:
    """A question to the scheduler about its load."""

    deadline: float
    connection: int | None  # that waits for the answer; None to see that the scheduler outlived the command


@dataclass
class Holders:
    """Who uses the cluster by `Cluster`, `connect` or `run`. Once its owner has left, it ends with the last one."""

    holds: dict[int, Hold] = field(default_factory=dict)  # by the number of each one's connection
    owner_left: bool = False
    kept: bool = False  # One of them had shutdown_on_close=False.


@dataclass
class Journal:
    """What the head has of the journal. Its intervals count from the request, and not from the head's start."""

    stored: list[Interval] = field(default_factory=list)
    total: Interval = field(default_factory=Interval)  # of those
    latest: Interval | None = None  # It is still growing.
    memory_deaths: int = 0  # that no interval has yet

    def so_far(self) -> Interval:
        return merge([self.total, self.latest]) if self.latest else self.total


@dataclass
class ProgressLines:
    """What the job log has been told of the work."""

    due_at: float | None = None  # once there has been work
    count: int = 0
    worked: float = 0  # the seconds in which there were tasks, since `earlier`
    earlier: dict[str, TaskTotals] = field(default_factory=dict)  # the totals from which the rate is measured
    errors: set[str] = field(default_factory=set)
    warned_of_limit: bool = False
    warned_of_no_client: bool = False


@dataclass
class ClusterState(HeadState):
    """The head of a cluster, which has the scheduler and the command, and which further jobs join."""

    listening: Listening | None = None
    ready: Ready | None = None
    command: CommandState = field(default_factory=CommandState)
    journal: Journal = field(default_factory=Journal)
    progress_lines: ProgressLines = field(default_factory=ProgressLines)
    no_workers_since: float | None = None  # while tasks wait and there is no worker
    idle_notice: Notice | None = None
    ending_notice: Notice | None = None  # while `daskslurm.ending()` is true
    ending_is_certain: bool = False  # A signal or a pre-emption is not undone by a longer time limit.
    load_queries: dict[int, LoadQuery] = field(default_factory=dict)
    last_query: int = 0
    holders: Holders = field(default_factory=Holders)
    autoscale: Autoscale = field(default_factory=Autoscale)


@dataclass
class JoinedState(HeadState):
    """The head of a job that joins a cluster."""

    welcome: Welcome | None = None
    network_warnings: tuple[str, ...] = ()  # for the cluster's users, who may never see this job's log
    cluster_heard_at: float = 0
    usage_sent_at: float = 0
    reported_workers: int = 0
    asked_slurm_at: float = 0  # about the cluster's job
    cluster_suspended: bool = False
    dismissed: bool = False
    cluster_lost: bool = False


def initial_state(request: Request, settings: Settings, head: str, token: str, wall_time: float) -> HeadState:
    names = sorted(request.nodes, key=lambda name: (name != head, name))
    limit = None if settings.outside_slurm else TimeLimit()
    if request.job_end:
        limit = TimeLimit(request.job_end - (request.job_start or request.created), request.job_end - wall_time)
    role = JoinedState if request.joins else ClusterState
    age = max(0, wall_time - request.created)
    return role(request, settings, head, token, age, {name: Node(name) for name in names}, {head}, limit)
