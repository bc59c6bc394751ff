"""What stops a node from taking part in any mode, and what only deserves a warning."""

import re
from collections.abc import Iterator

from daskslurm import text
from daskslurm.errors import DaskSlurmError
from daskslurm.node.facts import NodeFacts
from daskslurm.node.spill import LOW_SPACE
from daskslurm.plan.modes import INSTALL_RAPIDS, Mode
from daskslurm.settings.options import Settings

_SAME_EVERYWHERE = ("python", "dask", "distributed", "daskslurm")
_ONE_ENVIRONMENT = "use one Python environment, on a file system that all nodes see"
# For each use: the names in UCX_TLS that allow it, and those that after ^ rule it out.
_TRANSPORTS = {
    "RDMA": (r"ib|(rc|ud|dc)(_\w+)?|srd", {"ib"}),
    "GPU memory": (r"cuda(_copy)?", {"cuda", "cuda_copy"}),
    "NVLink": (r"cuda(_ipc)?", {"cuda", "cuda_ipc"}),
}
WHOLE_NODE_SRUN = "start it with `srun --ntasks-per-node=1 --whole --gpu-bind=none`, or without srun"


def _comparable(name: str, version: str) -> str:
    return ".".join(version.split(".")[:2]) if name == "python" else version


def check_node(node: NodeFacts, head: NodeFacts, settings: Settings) -> None:
    for name in _SAME_EVERYWHERE:
        if name not in node.versions:
            raise DaskSlurmError(f"{name} is not installed", _ONE_ENVIRONMENT)
        ours, theirs = node.versions[name], head.versions.get(name)
        if theirs and _comparable(name, ours) != _comparable(name, theirs):
            raise DaskSlurmError(f"{name} is {ours} here, but {theirs} on {head.name}", _ONE_ENVIRONMENT)
    if not node.disk.writable:
        cause = f"cannot write to the spill directory {node.disk.path}"
        raise DaskSlurmError(cause, "pass a --local-directory that is writable on every node")
    if settings.device == "gpu" and not node.gpus:
        if node.gpu_problem:
            raise DaskSlurmError(_no_driver(node), "check `nvidia-smi` there, or pass --device cpu")
        raise DaskSlurmError("the job has no GPU here", "ask Slurm for --gpus-per-node, or leave out --device gpu")
    if node.gpus and "dask_cuda" not in node.versions:
        cause = "the job has GPUs, but dask-cuda is not installed"
        raise DaskSlurmError(cause, f"{INSTALL_RAPIDS}, or pass --device cpu")
    if node.gpus and settings.rmm_pool_size and "rmm" not in node.versions:
        raise DaskSlurmError("an RMM pool needs rmm, which is not installed", INSTALL_RAPIDS)


def _no_driver(node: NodeFacts) -> str:
    return f"NVIDIA's driver does not answer for the job's GPUs ({node.gpu_problem})"


def warnings(node: NodeFacts, mode: Mode, settings: Settings) -> Iterator[str]:
    if node.gpu_problem:
        yield f"{_no_driver(node)}; starting CPU workers"
    yield from _out_of_reach(node, settings)
    if len(node.gpus) > node.cpus:
        yield f"{len(node.gpus)} GPU workers share {text.count(node.cpus, 'CPU')}; ask Slurm for --cpus-per-gpu"
    if node.disk.kind != "local":
        effect = "frees no memory" if node.disk.kind == "memory" else "is slow"
        where = f"{node.disk.path} is on {node.disk.filesystem}"
        yield f"{where}, so spilling {effect}; pass a --local-directory on node-local disk"
    if node.disk.free < LOW_SPACE:
        yield f"the spill disk at {node.disk.path} is full; pass another --local-directory"
    variables = node.variables | settings.env | settings.worker_env
    if ignored := sorted(name for name in variables if name.startswith(("DASK_UCX__", "DASK_DISTRIBUTED__UCX__"))):
        yield f"Dask ignores {', '.join(ignored)}; remove that spelling, as --mode sets UCX up"
    if mode.ucx:
        yield from _defeating(variables, node, mode)
        if node.ucx.problem:
            yield f"using the UCX from PyPI, as {node.ucx.problem}"


def _out_of_reach(node: NodeFacts, settings: Settings) -> Iterator[str]:
    lacking = []
    if node.grant.tasks > 1 and node.cpus < (node.grant.cpus or 0):
        lacking.append(f"{node.cpus} of {node.grant.cpus} CPUs")
    if settings.device != "cpu" and not node.gpu_problem and len(node.gpus) < (node.grant.gpus or 0):
        lacking.append(f"{len(node.gpus)} of {node.grant.gpus} GPUs")
    if lacking:
        fix = WHOLE_NODE_SRUN if node.grant.tasks > 1 else "start it from a batch script or salloc, without srun"
        yield f"only {' and '.join(lacking)} are within reach; {fix}"


def _allows(selection: str, transport: str, families: set[str]) -> bool:
    """`selection` is in UCX_TLS's form: a list, or after ^ a list of what to leave out."""
    names = set(selection.lower().lstrip("^").split(","))
    if selection.startswith("^"):
        return not names & families
    return "all" in names or any(re.fullmatch(transport, name.lstrip("\\")) for name in names)


def _defeating(variables: dict[str, str], node: NodeFacts, mode: Mode) -> Iterator[str]:
    if selection := variables.get("UCX_TLS"):
        needed = {"RDMA": mode.rdma, "GPU memory": bool(node.gpus), "NVLink": mode.needs_gpu}
        if lost := [use for use in needed if needed[use] and not _allows(selection, *_TRANSPORTS[use])]:
            yield f"UCX_TLS={selection} rules out {' and '.join(lost)} in mode {mode.name}; unset it"
    devices = variables.get("UCX_NET_DEVICES", "all")
    if mode.rdma and devices != "all":
        active = {port.name for port in node.ports if port.active}
        named = set(devices.lstrip("^").split(","))
        left = active - named if devices.startswith("^") else active & named
        if left != active:
            effect = "keeps UCX from picking the nearest RDMA port" if left else "leaves no active RDMA port"
            yield f"UCX_NET_DEVICES={devices} {effect}; unset it"
    if variables.get("UCXPY_PROGRESS_MODE", "thread") != "thread":
        yield f"UCXPY_PROGRESS_MODE={variables['UCXPY_PROGRESS_MODE']} makes idle workers spin; unset it"
    if "DASK_RMM__POOL_SIZE" in variables:
        yield "DASK_RMM__POOL_SIZE gives every process a pool, so it is left out; use --rmm-pool-size"
