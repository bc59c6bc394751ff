"""Define the parts of a plan."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from daskslurm import text
from daskslurm.errors import DaskSlurmError

if TYPE_CHECKING:  # The fork server does not need this import.
    from daskslurm.node.facts import NodeFacts

T = TypeVar("T")
ARENAS = "MALLOC_ARENA_MAX"


class Refusal(DaskSlurmError):
    """Some nodes cannot do what was asked."""

    def __init__(self, by_node: dict[str, DaskSlurmError]) -> None:
        folded = text.fold({node: error.cause for node, error in by_node.items()})
        cause = "; ".join(text.few([f"{hosts}: {cause}" for hosts, cause in folded], 3))
        super().__init__(cause, next(iter(by_node.values())).fix)
        self.by_node = by_node


def for_each(nodes: Iterable["NodeFacts"], decide: Callable[["NodeFacts"], T]) -> dict[str, T]:
    """Call `decide` for every node before raising `Refusal`, so that one run names all the nodes at fault."""
    decided, refused = {}, {}
    for node in nodes:
        try:
            decided[node.name] = decide(node)
        except DaskSlurmError as error:
            refused[node.name] = error
    if refused:
        raise Refusal(refused)
    return decided


@dataclass(frozen=True)
class Role:
    """The scheduler, the workers and the command each have their own variables, Dask config and keywords."""

    env: dict[str, str] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class GpuShape:
    id: str
    uuid: str
    vendor: str
    cpus: tuple[int, ...]
    env: dict[str, str]  # shows the worker its own GPU, and after it any that it must reach
    plain: bool = False  # an ordinary worker, not dask-cuda's
    pool: int = 0
    pool_maximum: int = 0  # 0 is none
    spill_at: int = 0


@dataclass(frozen=True)
class WorkerShape:
    name: str
    threads: int
    memory: int
    gpu: GpuShape | None = None

    @property
    def is_cuda(self) -> bool:
        """Return whether this is a dask-cuda worker."""
        return self.gpu is not None and not self.gpu.plain


@dataclass(frozen=True)
class NodePlan:
    name: str
    address: str
    interfaces: tuple[str, ...]  # in use, the workers' first
    spill_parent: str
    ucx_libraries: str
    workers: tuple[WorkerShape, ...]
    worker_role: Role
    other_addresses: tuple[str, ...] = ()  # on which the scheduler listens too, for jobs that have yet to choose
    memory: int = 0  # the job's, on this node
    granted_gpus: int = 0  # the job's, whether or not they have workers
    keeps_memory: bool = False
    has_one_arena: bool = False  # It is true if the plan sets ARENAS for the workers.
    notes: tuple[str, ...] = ()  # why a default is not the usual one here


@dataclass(frozen=True)
class SharedPlan:
    """Every node is sent this part of a plan."""

    mode: str
    protocol: str  # of the scheduler and the nannies
    worker_protocol: str
    published_address: str
    preload: tuple[str, ...]
    collections: tuple[str, ...]  # of Dask's, those that the command imports
    fork: bool
    job: str = ""  # one that has joined a cluster
    group: str = ""
    tuning: bool = False


@dataclass(frozen=True)
class ClusterInfo:
    """A job that joins must know this much of the cluster's first node and of its plan."""

    name: str
    versions: dict[str, str]
    hash_seed: str
    shared: SharedPlan


@dataclass(frozen=True)
class Plan:
    shared: SharedPlan
    reason: str  # why `auto` chose the mode
    network: str
    nodes: dict[str, NodePlan]  # the head first
    scheduler_role: Role
    command_role: Role
    scheduler_alone: bool  # its environment differs, so it cannot fork from the workers' server
    warnings: tuple[str, ...]

    @property
    def head(self) -> NodePlan:
        return next(iter(self.nodes.values()))

    @property
    def worker_count(self) -> int:
        return sum(len(node.workers) for node in self.nodes.values())
