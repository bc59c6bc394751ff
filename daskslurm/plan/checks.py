"""Check what every mode needs of a node, and warn of lesser problems."""

from collections.abc import Iterator, Sequence

from daskslurm.errors import DaskSlurmError
from daskslurm.node.facts import NodeFacts
from daskslurm.node.spill import LOW_SPACE
from daskslurm.plan import devices, ucx_variables
from daskslurm.plan.model import ClusterInfo
from daskslurm.plan.modes import Mode
from daskslurm.plan.ucx_variables import Capability
from daskslurm.settings.options import Settings

_SAME_EVERYWHERE = ("python", "dask", "distributed", "daskslurm")
_ONE_ENVIRONMENT = "use one Python environment, on a file system that all nodes see"
WHOLE_NODE_SRUN = "start it with `srun --ntasks-per-node=1 --whole --gpu-bind=none`, or without srun"


def _comparable(name: str, version: str) -> str:
    return ".".join(version.split(".")[:2]) if name == "python" else version


def check_node(node: NodeFacts, nodes: Sequence[NodeFacts], settings: Settings, head: NodeFacts | ClusterInfo) -> None:
    for name in _SAME_EVERYWHERE:
        if name not in node.versions:
            raise DaskSlurmError(f"{name} is not installed", _ONE_ENVIRONMENT)
        ours, theirs = node.versions[name], head.versions.get(name)
        if theirs and _comparable(name, ours) != _comparable(name, theirs):
            raise DaskSlurmError(f"{name} is {ours} here, but {theirs} on {head.name}", _ONE_ENVIRONMENT)
    if not node.disk.writable:
        cause = f"cannot write to the spill directory {node.disk.path}"
        raise DaskSlurmError(cause, "pass a --local-directory that is writable on every node")
    if settings.has_workers:
        devices.check(node, nodes, settings)


def cannot_spill(node: NodeFacts, settings: Settings) -> bool:
    """Return whether only tmpfs was found. Its files count against the job's limit, and no worker sees that."""
    return node.disk.kind == "memory" and not settings.local_directory


def warnings(node: NodeFacts, mode: Mode, settings: Settings) -> Iterator[str]:
    if not settings.has_workers:
        return
    yield from devices.warnings(node, settings, mode.ucx)
    yield from _unusable_resources(node, settings)
    if cannot_spill(node, settings):
        yield "spilling is off, as no disk was found; pass a --local-directory, such as one in your scratch space"
    elif node.disk.kind != "local":
        effect = "frees no memory" if node.disk.kind == "memory" else "is slow"
        where = f"{node.disk.path} is on {node.disk.filesystem}"
        yield f"{where}, so spilling {effect}; pass a --local-directory on node-local disk"
    if node.disk.free < LOW_SPACE:
        yield f"the spill disk at {node.disk.path} is full; pass another --local-directory"
    variables = node.worker_variables(settings)
    if ignored := sorted(name for name in variables if name.startswith(("DASK_UCX__", "DASK_DISTRIBUTED__UCX__"))):
        yield f"Dask ignores {', '.join(ignored)}; remove that spelling, as --mode sets UCX up"
    if mode.ucx:
        cuda = devices.cuda_workers(node, settings)
        needs = {Capability.RDMA: mode.rdma, Capability.GPU_MEMORY: cuda, Capability.NVLINK: mode.needs_gpu}
        yield from ucx_variables.warnings(node, settings, mode.name, needs)
        if node.ucx.problem:
            yield f"using the UCX from PyPI, as {node.ucx.problem}"


def _unusable_resources(node: NodeFacts, settings: Settings) -> Iterator[str]:
    lacking = []
    if node.grant.tasks > 1 and node.cpus < (node.grant.cpus or 0):
        lacking.append(f"{node.cpus} of {node.grant.cpus} CPUs")
    if settings.device != "cpu" and not node.gpu_problem and len(node.gpus) < (node.grant.gpus or 0):
        lacking.append(f"{len(node.gpus)} of {node.grant.gpus} GPUs")
    if lacking:
        fix = WHOLE_NODE_SRUN if node.grant.tasks > 1 else "start it from a batch script or salloc, without srun"
        yield f"only {' and '.join(lacking)} are within reach; {fix}"
