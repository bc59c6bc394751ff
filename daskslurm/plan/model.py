"""What a plan says."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from daskslurm import text
from daskslurm.errors import DaskSlurmError

if TYPE_CHECKING:  # the fork server needs none of it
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
    """Ask every node before refusing, so that one run names all who are at fault."""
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
    """How the scheduler, the workers or the command are set up."""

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
        """Whether it is dask-cuda's."""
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
    keeps_memory: bool = False
    arenas: int = 0  # of glibc's allocator in each worker, if we choose them


@dataclass(frozen=True)
class Shared:
    """The part of a plan that every node is told."""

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
class Host:
    """What a job that joins must know of the cluster's first node, and of its plan."""

    name: str
    versions: dict[str, str]
    hash_seed: str
    shared: Shared


@dataclass(frozen=True)
class Plan:
    shared: Shared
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
