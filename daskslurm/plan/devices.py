"""Check what `--device` needs of a node, and decide which GPUs each role sees."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from daskslurm import text
from daskslurm.errors import DaskSlurmError
from daskslurm.node.facts import NodeFacts
from daskslurm.node.gpus import AMD, NVIDIA, showing
from daskslurm.plan.model import Role
from daskslurm.settings.options import Settings

INSTALL_RAPIDS = "install daskslurm[cu12] or daskslurm[cu13]"
_PLAIN = "pass --device gpu-plain for PyTorch, JAX or AMD's GPUs"
_CUDF_TRUE = ("on", "true", "1")


def cuda_workers(node: NodeFacts, settings: Settings) -> bool:
    """Return whether the node's workers are dask-cuda's."""
    return bool(node.gpus) and settings.device != "gpu-plain"


def claim(node: NodeFacts, unmanaged: Collection[str]) -> NodeFacts:
    """Where Slurm manages no GPUs, those in view go to a job that asks for GPU workers."""
    return replace(node, gpus=node.ungranted_gpus, ungranted_gpus=()) if node.name in unmanaged else node


def check(node: NodeFacts, nodes: Sequence[NodeFacts], settings: Settings) -> None:
    if node.gpu_problem and any(other.gpus for other in nodes):
        cause = f"a GPU here fails, while others of the job work ({node.gpu_problem})"
        raise DaskSlurmError(cause, "report this node; leave it out with sbatch's --exclude, or pass --min-nodes")
    if settings.device in ("gpu", "gpu-plain") and not node.gpus:
        raise _no_gpu(node, settings)
    if not cuda_workers(node, settings):
        return
    if "dask_cuda" not in node.versions:
        cause = "the job has GPUs, but dask-cuda is not installed"
        raise DaskSlurmError(cause, f"{INSTALL_RAPIDS}; or {_PLAIN}, or --device cpu")
    if settings.rmm_pool_size and "rmm" not in node.versions:
        raise DaskSlurmError("an RMM pool needs rmm, which is not installed", INSTALL_RAPIDS)


def _no_gpu(node: NodeFacts, settings: Settings) -> DaskSlurmError:
    if node.gpu_problem and settings.device == "gpu-plain":
        cause = f"no driver answers for the job's GPUs ({node.gpu_problem})"
        return DaskSlurmError(cause, "check `nvidia-smi` or `rocm-smi` there, or pass --device cpu")
    if node.gpu_problem:
        return DaskSlurmError(_no_driver(node), f"check `nvidia-smi` there; or {_PLAIN}, or --device cpu")
    if node.ungranted_gpus:
        without_scontrol = "start this as `srun env CUDA_VISIBLE_DEVICES=... daskslurm up`"
        fix = f"ask Slurm for --gpus-per-node; if it manages no GPUs, and scontrol is absent, {without_scontrol}"
        return DaskSlurmError("the job has no GPU here, and those in view may be other jobs'", fix)
    fix = f"ask Slurm for --gpus-per-node, or leave out --device {settings.device}"
    return DaskSlurmError("the job has no GPU here", fix if settings.device == "gpu-plain" else f"{fix}; or {_PLAIN}")


def _no_driver(node: NodeFacts) -> str:
    return f"NVIDIA's driver does not answer for the job's GPUs ({node.gpu_problem})"


def for_everyone(node: NodeFacts) -> Role:
    if not node.gpus:
        return Role()
    defaults = {}
    if node.gpus[0].vendor == NVIDIA:
        # NVML, and so Slurm and dask-cuda, number GPUs by bus; CUDA by default puts the fastest first.
        defaults["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    if any(gpu.is_slice for gpu in node.gpus):
        # This is UCX's default. Unless it is set, ucxx asks for the whole GPU's memory, which NVML refuses.
        defaults["UCX_CUDA_COPY_MAX_REG_RATIO"] = "0.1"
    env = {name: value for name, value in defaults.items() if name not in node.variables}
    return Role(env | showing(node.gpus[0].vendor, [gpu.id for gpu in node.gpus]))


def for_scheduler(node: NodeFacts) -> Role:
    """Show the scheduler one GPU, since the graphs that it unpickles may hold GPU objects."""
    return Role(showing(node.gpus[0].vendor, [node.gpus[0].id])) if node.gpus else Role()


def for_workers(node: NodeFacts, settings: Settings) -> Role:
    if settings.device == "gpu-plain":
        # PyTorch's DataLoader starts processes, which a daemon may not.
        return Role(config={"distributed.worker.daemon": False})
    variables = node.worker_variables(settings)
    if node.gpus and node.gpus[0].memory and variables.get("CUDF_SPILL", "").lower() in _CUDF_TRUE:
        # dask-cuda sets cuDF's options from its keywords, over those from the variables.
        level = variables.get("CUDF_SPILL_STATS", "")
        return Role(options={"enable_cudf_spill": True, "cudf_spill_stats": int(level) if level.isdecimal() else 0})
    return Role()


def warnings(node: NodeFacts, settings: Settings, ucx: bool) -> Iterator[str]:
    if node.gpu_problem:
        yield f"{_no_driver(node)}; starting CPU workers; {_PLAIN}"
    if node.ungranted_gpus:
        device = "gpu-plain" if node.ungranted_gpus[0].vendor == AMD else "gpu"
        seen = f"starting CPU workers, as the job was not given the {text.count(len(node.ungranted_gpus), 'GPU')} here"
        yield f"{seen}; ask Slurm for --gpus-per-node, or where it manages no GPUs pass --device {device}"
    if node.gpus_guessed:
        taken = f"Slurm does not say which GPUs are the job's, so it takes the first {len(node.gpus)}"
        yield f"{taken}, which another job may use too; ask for whole nodes with --exclusive"
    if settings.device == "cpu" and (node.grant.gpus or 0) > 1:
        crowded = f"with --device cpu, every worker's tasks take the first of the {node.grant.gpus} GPUs"
        yield f"{crowded}; --device gpu-plain gives each GPU a worker"
    if len(node.gpus) > node.cpus:
        yield f"{len(node.gpus)} GPU workers share {text.count(node.cpus, 'CPU')}; ask Slurm for --cpus-per-gpu"
    if cuda_workers(node, settings):
        yield from _cuda_warnings(node, settings, ucx)
    elif node.gpus:
        if not node.gpus[0].uuid:
            yield "no driver describes the GPUs, so they are taken on Slurm's word, and workers are not kept near them"
        if settings.rmm_pool_size:
            yield "--rmm-pool-size has no effect with --device gpu-plain"


def _cuda_warnings(node: NodeFacts, settings: Settings, ucx: bool) -> Iterator[str]:
    if "cupy" in node.versions and not {"numba", "rmm"} <= node.versions.keys():
        yield f"Dask cannot move or spill CuPy arrays without numba and rmm; {INSTALL_RAPIDS}"
    if all(gpu.memory for gpu in node.gpus):
        return
    share = settings.rmm_pool_size
    is_fraction = ucx if share is None else 0 < share <= 1
    if is_fraction:
        yield "the GPU reports no memory size, so it gets no RMM pool; give --rmm-pool-size in bytes, such as 20GB"
    if settings.device_memory_limit > 1:
        yield "--device-memory-limit has no effect on a GPU with no memory of its own"
