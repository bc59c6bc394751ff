"""Divide one node's share of the job among workers."""

import math
import re

from daskslurm import text
from daskslurm.errors import DaskSlurmError
from daskslurm.node.facts import NodeFacts
from daskslurm.node.gpus import Gpu, showing
from daskslurm.plan.devices import cuda_workers
from daskslurm.plan.model import GpuShape, WorkerShape
from daskslurm.settings.options import Settings

MIB, GIB = 2**20, 2**30
SCHEDULER_POOL = 10**9
DEFAULT_POOL = 0.7
_RMM_ALIGNMENT = 256
COMFORTABLE_WORKER = 512 * MIB
# With pandas loaded a worker holds about this much before its first task, and its nanny would kill it.
_SMALLEST_WORKER = 200 * MIB


def reserved_memory(total: int, is_head: bool) -> int:
    """Return the memory for the agent and the nannies, and on the first node also the scheduler and the command."""
    if is_head:
        return min(max(total // 4, min(total // 2, GIB)), 32 * GIB)
    return min(max(total // 20, 128 * MIB), 2 * GIB)


def _notebook_memory(node: NodeFacts) -> int:
    """Return the memory that a notebook on this node holds, plus room to grow."""
    held = node.grant.notebook_memory
    return held + node.memory // 8 if held else 0


def _reserved_cpus(total: int, is_head: bool) -> int:
    if not is_head or total < 3:
        return 0
    return 1 if total < 16 else 2


def shape_workers(node: NodeFacts, settings: Settings, is_head: bool, ucx: bool) -> tuple[WorkerShape, ...]:
    if not settings.has_workers:
        return ()
    memory = node.memory - reserved_memory(node.memory, is_head) - _notebook_memory(node)
    threads = _gpu_threads(node, settings) if node.gpus else _cpu_threads(node, settings, is_head, memory)
    count = len(threads)
    limit = _memory_limit(node, settings)
    # Where Slurm does not track memory, the job's share is only our guess.
    if limit and limit * count > node.memory / node.grant.fraction and "memory_limit" not in settings.worker_option:
        asked = f"{text.count(count, 'worker')} of {text.size(limit)}"
        cause = f"{asked} would not fit in the job's {text.size(node.memory)} on this node"
        raise DaskSlurmError(cause, "lower --memory-limit, or ask Slurm for more with --mem")
    if limit is None and memory < count * _SMALLEST_WORKER:
        cause = f"the job's {text.size(node.memory)} on this node is too little for {text.count(count, 'worker')}"
        raise DaskSlurmError(cause, "ask Slurm for more with --mem, or lower --workers-per-node")
    # Memory follows threads, as far as each worker keeps what it needs to run at all.
    spare = memory - count * _SMALLEST_WORKER
    return tuple(
        WorkerShape(
            name=f"{node.name}-{index}",
            threads=own,
            memory=_SMALLEST_WORKER + spare * own // sum(threads) if limit is None else limit,
            gpu=_shape_gpu(node, index, settings, is_head, ucx) if node.gpus else None,
        )
        for index, own in enumerate(threads)
    )


def likely_workers(settings: Settings, versions: dict[str, str]) -> tuple[int, int] | None:
    """Estimate the workers and the total threads of a node from sbatch's options, or return None."""
    gpus = re.search(r"(\d+)$", settings.gpus_per_node or "") or re.search(r"gpu\S*:(\d+)$", settings.gres or "")
    if gpus and settings.device != "cpu":
        count = settings.workers_per_node or int(gpus[1]) or 1
        return count, count * (settings.threads_per_worker or 1)
    if not (settings.cpus_per_task or "").isdecimal() or settings.exclusive:
        count = settings.workers_per_node or 0
        return (count, count * (settings.threads_per_worker or 1)) if count else None
    node = NodeFacts("", int(settings.cpus_per_task or 1), 2**60, versions=versions)
    try:
        threads = _cpu_threads(node, settings, False, 2**60)
    except DaskSlurmError:  # The job will report this itself.
        return None
    return len(threads), sum(threads)


def _memory_limit(node: NodeFacts, settings: Settings) -> int | None:
    """Return a worker's limit in bytes, 0 for no limit, or None if the user has not set one."""
    limit = settings.memory_limit
    return None if limit is None else int(limit * node.memory if limit <= 1 else limit)


def _cpu_threads(node: NodeFacts, settings: Settings, is_head: bool, memory: int) -> list[int]:
    count, each = settings.workers_per_node, settings.threads_per_worker
    if not (count or each) and "netCDF4" in node.versions:
        each = 1  # It calls HDF5 without the GIL or a lock, and crashes a process in which two threads use it.
    _check_fit(node, settings, count or 1, each or 1)
    cpus = node.cpus - _reserved_cpus(node.cpus, is_head or bool(node.grant.notebook_memory))
    if not count:
        # Processes escape the GIL, and threads share data. Few threads each serve most work well.
        usual = 1 if node.cpus <= 8 else 2 if node.cpus <= 16 else 4
        by_cpus = cpus // each if each else math.ceil(cpus / usual)
        count = max(1, min(by_cpus, memory // (_memory_limit(node, settings) or COMFORTABLE_WORKER)))
    if each:
        return [each] * count
    base, extra = divmod(max(cpus, count), count)
    return [base + (index < extra) for index in range(count)]


def _gpu_threads(node: NodeFacts, settings: Settings) -> list[int]:
    count = settings.workers_per_node or len(node.gpus)
    if count > len(node.gpus):
        cause = f"{count} GPU workers were asked for, but the job has {text.count(len(node.gpus), 'GPU')} here"
        raise DaskSlurmError(cause, "leave out --workers-per-node, or pass --device cpu")
    each = settings.threads_per_worker or 1
    if each > 1:  # With one thread each, every GPU gets a worker even if they share a CPU.
        _check_fit(node, settings, count, each)
    return [each] * count


def _check_fit(node: NodeFacts, settings: Settings, count: int, each: int) -> None:
    """Refuse more threads than CPUs. Dask's own keywords are taken unchecked, here and for memory, as in Dask."""
    if count * each > node.cpus and "nthreads" not in settings.worker_option:
        asked = f"{text.count(count, 'worker')} of {text.count(each, 'thread')}"
        cause = f"{asked} would not fit on the job's {text.count(node.cpus, 'CPU')} on this node"
        fix = "lower --workers-per-node or --threads-per-worker, or ask Slurm for more with --cpus-per-task"
        raise DaskSlurmError(cause, fix)


def _of_gpu(share: float, gpu: Gpu, flag: str) -> int:
    amount = int(share * gpu.memory if share <= 1 else share)
    if gpu.memory and amount > gpu.memory:
        cause = f"{flag} is {text.size(amount)}, but a GPU here has {text.size(gpu.memory)}"
        raise DaskSlurmError(cause, "give a fraction of the GPU, such as 0.7")
    return amount


def scheduler_pool(head: NodeFacts, settings: Settings, ucx: bool) -> int:
    has_cuda_workers = settings.has_workers and cuda_workers(head, settings)
    return SCHEDULER_POOL if ucx and has_cuda_workers and settings.rmm_pool_size != 0 else 0


def _kept_from_pool(gpu: Gpu) -> int:
    """Return the GPU memory left to CUDA contexts, NCCL, cuBLAS and the command, since a pool never shrinks."""
    return min(max(gpu.memory // 10, 2 * GIB), gpu.memory * 15 // 100)


def _shape_gpu(node: NodeFacts, index: int, settings: Settings, is_head: bool, ucx: bool) -> GpuShape:
    gpu = node.gpus[index]
    if not cuda_workers(node, settings):
        return GpuShape(gpu.id, gpu.uuid, gpu.vendor, gpu.cpus, showing(gpu.vendor, [gpu.id]), plain=True)
    share = settings.rmm_pool_size
    if share is None:
        share = DEFAULT_POOL if ucx else 0
    pool = _of_gpu(share, gpu, "--rmm-pool-size")
    spill_at = _of_gpu(settings.device_memory_limit, gpu, "--device-memory-limit") if gpu.memory else 0
    maximum = gpu.memory - _kept_from_pool(gpu)
    if is_head and index == 0 and gpu.memory and (taken := scheduler_pool(node, settings, ucx)):
        pool = min(pool, max(pool, int(DEFAULT_POOL * gpu.memory)) - taken)
        spill_at = min(spill_at, max(spill_at - taken, gpu.memory // 2))
        maximum = max(maximum - taken, 0)
        if pool <= 0:
            cause = f"a GPU of {text.size(gpu.memory)} cannot hold the scheduler's RMM pool and a worker's"
            raise DaskSlurmError(cause, "pass --rmm-pool-size 0")
    # Managed memory is meant to outgrow the GPU.
    limited = pool and gpu.memory and not settings.worker_option.get("rmm_managed_memory")
    # Where the user has asked for more, a pool must still reach the size at which its worker spills.
    maximum = max(maximum, pool, min(spill_at + gpu.memory // 20, gpu.memory)) if limited else 0
    rotated = node.gpus[index:] + node.gpus[:index]  # CUDA IPC needs the other GPUs to be visible.
    return GpuShape(
        id=gpu.id,
        uuid=gpu.uuid,
        vendor=gpu.vendor,
        cpus=gpu.cpus,
        env=showing(gpu.vendor, [one.id for one in rotated]),
        pool=pool // _RMM_ALIGNMENT * _RMM_ALIGNMENT,
        pool_maximum=maximum // _RMM_ALIGNMENT * _RMM_ALIGNMENT,
        spill_at=spill_at,
    )


def room_for_results(memory_limit: float) -> float:
    """Return the bytes that workers with this limit in all can hold before Dask spills. A limit of 0 is none."""
    return memory_limit * 0.6 if memory_limit else math.inf
