"""From what a run has used to the sbatch flags that would have fitted it."""

import math
from dataclasses import dataclass

from daskslurm.plan.sizing import COMFORTABLE_WORKER, GIB, MIB, reserved_memory

_SPILLS_AT = 0.6  # of a worker's limit, by Dask's default
_MARGIN = 1.25
_LEAST_MINUTES = 5
_OUR_PROCESSES = 256 * MIB  # the agent, the fork server and the nannies


@dataclass(frozen=True)
class Used:
    """Counts and sizes are those of the largest node."""

    nodes: int
    cpus: int
    gpus: int
    workers: int
    memory: int  # that the job held
    worker_memory: int  # at the fullest one's peak
    head_memory: int  # the peaks of the scheduler and the command
    seconds: float | None  # None while it runs
    short_of_memory: bool = False
    idle: bool = False


def sbatch_flags(used: Used) -> list[str]:
    nodes, cpus, data = used.nodes, used.cpus, used.worker_memory * used.workers
    if used.idle and nodes > 1:
        nodes = math.ceil(nodes / 2)
        data = data * used.nodes // nodes
    elif used.idle and not used.gpus:
        cpus = math.ceil(cpus / 2)
    flags = [f"--nodes={nodes}", f"--cpus-per-task={cpus}", f"--mem={_gibibytes(used, data)}G"]
    if used.gpus:
        flags.append(f"--gpus-per-node={used.gpus}")
    if used.seconds is not None:
        hours, minutes = divmod(max(math.ceil(used.seconds * _MARGIN / 60), _LEAST_MINUTES), 60)
        flags.append(f"--time={hours}:{minutes:02}:00")
    return flags


def _gibibytes(used: Used, data: int) -> int:
    """The least at which the first node's workers hold `data` without spilling, beside its other processes."""
    for_workers = max(data / _SPILLS_AT, used.workers * COMFORTABLE_WORKER)
    # A peak that a limit has cut off says too little.
    least = max((data + used.head_memory) * _MARGIN + _OUR_PROCESSES, used.memory * 2 if used.short_of_memory else 0)
    count = math.ceil(least / GIB)
    while count * GIB - reserved_memory(count * GIB, is_head=True) < for_workers:
        count += 1
    return count
