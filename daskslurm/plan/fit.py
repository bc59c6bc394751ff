"""Work out the sbatch flags that would have fitted what a run has used."""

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
    seconds: float | None  # None if the work has not been seen to end
    program_memory: int = 0  # if every thread ran the largest program of any task at once
    node_memory: int = 0  # the most that the whole job was seen to hold
    short_of_memory: bool = False
    idle: bool = False


def sbatch_flags(used: Used) -> list[str]:
    nodes, cpus = used.nodes, used.cpus
    data = used.worker_memory * used.workers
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
    """Return the least memory at which the first node's workers hold `data` unspilled, beside its other processes."""
    for_workers = max(data / _SPILLS_AT, used.workers * COMFORTABLE_WORKER)
    # A peak that a limit has cut off says too little.
    least = used.memory * 2 if used.short_of_memory else 0.0
    moved_here = data - used.worker_memory * used.workers  # from the nodes that are left out
    ours = (data + used.head_memory) * _MARGIN + _OUR_PROCESSES
    # The figure for programs is an upper bound, and they did fit in what the job held.
    least = max(least, ours, min(ours + used.program_memory * _MARGIN, used.memory + moved_here))
    least = max(least, (used.node_memory + moved_here) * _MARGIN)
    count = math.ceil(least / GIB)
    while count * GIB - reserved_memory(count * GIB, is_head=True) < for_workers:
        count += 1
    return count
