"""Messages between an agent and the head. The agent also relays those of `roles`."""

from dataclasses import dataclass, field

from daskslurm.node.counters import Comparison
from daskslurm.node.facts import NodeFacts
from daskslurm.plan.model import NodePlan, Role, SharedPlan
from daskslurm.protocol.message import Message

# Head to agent


@dataclass(frozen=True)
class TryNetwork(Message, kind="probe"):
    """Open a second link to the head, at this address."""

    address: str
    cluster_address: str = ""  # in a job that joins: also reach the cluster's head there
    is_last: bool = False  # No other network is left to try.


@dataclass(frozen=True)
class Start(Message, kind="plan"):
    """Start this node's part of the plan."""

    node: NodePlan
    shared: SharedPlan
    scheduler: Role | None  # only for the head's node
    scheduler_alone: bool
    import_paths: tuple[str, ...]
    token: str
    import_fingerprints: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class AbandonPlan(Message, kind="disown"):
    """Another plan follows, so the end of this one's processes is no fault."""


@dataclass(frozen=True)
class Stop(Message, kind="stop"):
    why: str = ""  # for the job log
    gently: bool = True  # If the scheduler is gone, workers would only wait for it.


# Agent to head


@dataclass(frozen=True)
class Facts(Message, kind="facts"):
    facts: NodeFacts
    import_fingerprints: dict[str, str] = field(default_factory=dict)  # from the first node's check of the import cache


@dataclass(frozen=True)
class NetworkTried(Message, kind="probed"):
    problem: str = ""


@dataclass(frozen=True)
class PlanAbandoned(Message, kind="disowned"):
    pass


@dataclass(frozen=True)
class AgentSignalled(Message, kind="signalled"):
    """The agent got a signal. The head decides what follows, so that the command learns of it before workers go."""

    number: int


@dataclass(frozen=True)
class NodeFailed(Message, kind="failed"):
    cause: str
    fix: str
    status: int
    terminated: bool = False  # A process there died of SIGTERM.
    tail: tuple[str, ...] = ()  # of its log


@dataclass(frozen=True)
class Stopped(Message, kind="node-stopped"):
    """This is the agent's last message. The link closes once the spill directory is gone."""

    counters: Comparison | None = None
    notes: tuple[str, ...] = ()
