"""All that the head knows. Only `step.on_event` changes it. Times are seconds in which the head has run."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto

from daskslurm.head.elastic.state import Elastic
from daskslurm.head.script import Script
from daskslurm.node.facts import NodeFacts
from daskslurm.plan.findings import Finding, Measurement
from daskslurm.plan.model import NodePlan, Plan, Refusal
from daskslurm.plan.network import Network
from daskslurm.plan.proof import Proof
from daskslurm.protocol.agent import Stopped
from daskslurm.protocol.member import Welcome
from daskslurm.protocol.roles import Listening, SchedulerUsage, WorkerUsage
from daskslurm.rundir.records import Failure, Notice, Phase, Progress, Ready, Request
from daskslurm.settings.options import Settings


class NodeState(Enum):
    JOINING = auto()  # until it is given its part of the plan
    STARTING = auto()
    PROVEN = auto()
    DRAINING = auto()  # told to stop
    GONE = auto()


class Stage(Enum):
    """What the cluster waits for, in order."""

    PREPARING = auto()  # the scheduler file's place and the command are checked
    CALLING = auto()  # in a job that joins, the cluster's welcome
    GATHERING = auto()  # every node's facts
    CHECKING = auto()  # Slurm's word on GPUs that it has not granted
    PROBING = auto()  # every node tries a network
    STARTING_SCHEDULER = auto()
    STARTING_WORKERS = auto()
    PROVING = auto()
    DISOWNING = auto()  # every node lets go of a plan that failed its proof
    MEASURING = auto()  # only for `doctor --bandwidth`
    PUBLISHING = auto()  # the scheduler file is written
    RUNNING = auto()
    STOPPING_COMMAND = auto()
    STOPPING_NODES = auto()
    CLEANING_UP = auto()
    DONE = auto()


_PHASES = {
    Stage.PREPARING: Phase.JOINING,
    Stage.CALLING: Phase.JOINING,
    Stage.GATHERING: Phase.JOINING,
    Stage.CHECKING: Phase.CHECKING,
    Stage.PROBING: Phase.NETWORK,
    Stage.STARTING_SCHEDULER: Phase.SCHEDULER,
    Stage.STARTING_WORKERS: Phase.WORKERS,
    **dict.fromkeys([Stage.PROVING, Stage.DISOWNING, Stage.MEASURING, Stage.PUBLISHING], Phase.PROVING),
    Stage.RUNNING: Phase.RUNNING,
    **dict.fromkeys([Stage.STOPPING_COMMAND, Stage.STOPPING_NODES, Stage.CLEANING_UP, Stage.DONE], Phase.STOPPING),
}


@dataclass
class Node:
    """One job's share of one host."""

    name: str  # unique in the cluster
    job: str
    state: NodeState = NodeState.JOINING
    linked: bool = False
    heard_at: float = 0
    pulse_at: float | None = None  # when it was last heard on the workers' network
    lost_at: float | None = None  # when its agent died or fell silent
    signal: tuple[int, float] | None = None  # a stop signal and its time, while the rest of the job may get one too
    facts: NodeFacts | None = None
    network_problem: str = ""
    spill: str = ""  # known once its workers have started
    has_nannies: bool = True
    usage: WorkerUsage | None = None
    reached_at: float | None = None  # when it was first heard after it was told to stop
    stopped: Stopped | None = None


@dataclass
class Allocation:
    """One Slurm job."""

    job: str
    length: float = 0
    ends_at: float | None = None
    ask_at: float | None = 0  # when to ask Slurm next; None while it is being asked
    warned: bool = False
    warned_for_good: bool = False  # by a signal or a pre-emption, which a longer limit does not undo


@dataclass(frozen=True)
class Ending:
    status: int
    reason: str


@dataclass
class Verdict:
    """The first ending stands. Failures that arrive just after the first are weighed with it."""

    ending: Ending | None = None  # one that is nobody's failure
    failures: list[Failure] = field(default_factory=list)
    reached_at: float | None = None
    explaining: bool = False  # SIGTERM came before any root cause, and Slurm is being asked why

    @property
    def reached(self) -> bool:
        return self.reached_at is not None


@dataclass(frozen=True)
class Question:
    """The scheduler has been asked for its load."""

    deadline: float
    visitor: int | None  # None: to see that it outlived the command


@dataclass
class ClusterState:
    request: Request
    settings: Settings
    head: str
    token: str
    age: float  # of the request, when the head began
    allocations: dict[str, Allocation]
    nodes: dict[str, Node]  # the head's first
    left_out: dict[str, str] = field(default_factory=dict)  # node -> cause

    stage: Stage = Stage.PREPARING
    stage_began: float = 0
    awaited: set[str] = field(default_factory=set)  # the stage ends when none is left
    verdict: Verdict = field(default_factory=Verdict)
    stop_signal_at: float | None = None
    passed_on_at: dict[int, float] = field(default_factory=dict)  # when the command last got each warning signal

    # The start
    script: Script = Script()
    scheduler_file: str = ""
    import_seals: dict[str, str] = field(default_factory=dict)
    logs_seen: frozenset[str] = frozenset()  # the nodes that have made a log
    logs_listed_at: float = 0
    networks: list[Network] = field(default_factory=list)  # the one being tried or in use, and those left to try
    network_refusals: list[Refusal] = field(default_factory=list)
    plan: Plan | None = None
    listening: Listening | None = None
    proving: tuple[str, ...] = ()  # the nodes that the proof under way covers
    findings: tuple[Finding, ...] = ()
    proof: Proof = field(default_factory=Proof)
    measured: tuple[Measurement, ...] = ()
    warnings: list[str] = field(default_factory=list)
    stored_progress: Progress | None = None

    # The run
    ready: Ready | None = None
    ready_at: float | None = None
    command_status: int | None = None
    starving_since: float | None = None
    restarts: Counter[str] = field(default_factory=Counter)  # by cause
    short_of_memory: bool = False  # a worker or the command has died of it
    scheduler_usage: SchedulerUsage | None = None
    command_memory: int = 0  # the most
    idle_notice: Notice | None = None
    limit_notice: Notice | None = None
    questions: dict[int, Question] = field(default_factory=dict)
    questions_asked: int = 0

    elastic: Elastic = field(default_factory=Elastic)

    # In a job that joins
    welcome: Welcome | None = None
    outward: tuple[Finding, ...] = ()
    cluster_warnings: tuple[str, ...] = ()  # for its users, who may never see this job's log
    cluster_heard_at: float = 0
    usage_told_at: float = 0
    dismissed: bool = False
    cluster_lost: bool = False

    # The end
    served: float = 0
    lines: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    explanations: dict[str, None] = field(default_factory=dict)  # shown only if the run fails

    @classmethod
    def begin(cls, request: Request, settings: Settings, head: str, token: str, wall_time: float) -> "ClusterState":
        names = sorted(request.nodes, key=lambda name: (name != head, name))
        allocation = Allocation(request.job)
        if request.job_end:
            allocation.length = request.job_end - (request.job_start or request.created)
            allocation.ends_at = request.job_end - wall_time
        nodes = {name: Node(name, request.job) for name in names}
        age = max(0, wall_time - request.created)
        return cls(request, settings, head, token, age, {request.job: allocation}, nodes, awaited={head})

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

    def planned(self) -> list[NodePlan]:
        return [node for node in self.plan.nodes.values() if self.is_member(node.name)] if self.plan else []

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
