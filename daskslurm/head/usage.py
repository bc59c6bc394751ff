"""How much of its job a cluster has used, and what the next job should ask for."""

import math
from typing import Any

from daskslurm.errors import Status
from daskslurm.head.elastic.state import Job
from daskslurm.head.state import ClusterState
from daskslurm.plan import fit

# Shorter runs are mostly start-up, and say nothing of the job's size.
_HINT_AFTER = 60.0


def figures(state: ClusterState, now: float) -> dict[str, Any]:
    """The `usage` of summary.json."""
    assert state.plan and state.ready_at is not None
    served, scheduler = now - state.ready_at, state.scheduler_usage
    reports = {name: node.usage for name, node in state.nodes.items() if node.usage and name in state.plan.nodes}
    threads = sum(worker.threads for node in state.planned() for worker in node.workers)
    cpu_seconds = sum(one.cpu_seconds for name, one in reports.items() if state.is_member(name))
    joined = [(job, job.capacity.threads, job.admitted_at or 0) for job in state.elastic.history if job.capacity]
    theirs = [job.usage for job, _, _ in joined if job.usage]
    cpu_seconds += sum(one.cpu_seconds for one in theirs)
    thread_seconds = threads * served + sum(own * max(0, min(job.ended_at or now, now) - at) for job, own, at in joined)
    if joined:  # on average
        threads = round(thread_seconds / max(served, 1))
    fullest = max([*reports.values(), *theirs], key=lambda one: one.fullness, default=None)
    has_gpus = bool(joined) or any(worker.gpu for node in state.plan.nodes.values() for worker in node.workers)
    found = {
        "ready_seconds": state.ready.seconds if state.ready else round(state.age + state.ready_at, 2),
        "served_seconds": served,
        "threads": threads,
        "cpu_use": cpu_seconds / thread_seconds if reports and thread_seconds and served > 1 else None,
        "peak_worker_memory": fullest.peak_memory if fullest else None,
        "worker_memory_limit": fullest.memory_limit if fullest else None,
        "spilled_bytes": scheduler.spilled if scheduler else None,
        "gpu_use": scheduler.gpu_use if scheduler and has_gpus else None,
        "peak_command_memory": state.command_memory or None,
        "peak_scheduler_memory": scheduler.peak_memory if scheduler else None,
        "tasks": scheduler.tasks if scheduler else None,
        "clients": scheduler.clients if scheduler else None,
        "restarts": dict(state.restarts.most_common()),
    }
    if history := state.elastic.history:
        first = 0 if state.settings.outside_slurm else len(state.nodes) * (state.age + now)
        found["further_jobs"] = len(history)
        found["node_seconds"] = first + sum(job.nodes * _held_for(job, now) for job in history)
    return found | {"hint": hint(found, state.short_of_memory), "sbatch_flags": _flags(state, found)}


def _held_for(job: Job, now: float) -> float:
    return 0 if job.started_at is None else (now if job.ended_at is None else job.ended_at) - job.started_at


def _fullness(found: dict[str, Any]) -> float:
    return float((found["peak_worker_memory"] or 0) / (found["worker_memory_limit"] or math.inf))


def _ran_short(found: dict[str, Any]) -> bool:
    return _fullness(found) > 0.9 or (found["spilled_bytes"] or 0) > (found["worker_memory_limit"] or math.inf)


def _was_idle(found: dict[str, Any]) -> bool:
    busiest = max(found["cpu_use"] or 0, found["gpu_use"] or 0)
    measured = found["cpu_use"] is not None and found["served_seconds"] > _HINT_AFTER
    return measured and busiest < 0.15 and _fullness(found) < 0.4


def hint(found: dict[str, Any], died_of_memory: bool = False) -> str:
    if found["clients"] == 0:
        return "no client ever connected, so no worker was used; a script connects with Client()"
    if _ran_short(found):
        return "workers ran short of memory; ask for more --mem or more nodes"
    if died_of_memory:
        return "a process ran out of memory; ask for more --mem"
    if _was_idle(found):
        return "workers were mostly idle, with memory to spare; a smaller job would cost less"
    return ""


def _flags(state: ClusterState, found: dict[str, Any]) -> list[str] | None:
    if state.settings.outside_slurm or state.elastic.history:
        return None
    if not found["clients"] or not found["peak_worker_memory"] or not state.facts():
        return None
    seconds = found["ready_seconds"] + found["served_seconds"]
    if state.verdict.ending and state.verdict.ending.status == Status.TIME_LIMIT:
        seconds *= 2  # nothing tells how much was left
    used = fit.Used(
        nodes=len(state.facts()),
        cpus=max(node.cpus for node in state.facts()),
        gpus=max(sum(bool(worker.gpu) for worker in node.workers) for node in state.planned()),
        workers=max(len(node.workers) for node in state.planned()),
        memory=max(node.memory for node in state.facts()),
        worker_memory=found["peak_worker_memory"],
        head_memory=found["peak_scheduler_memory"] + state.command_memory,
        seconds=seconds if state.stopping else None,
        short_of_memory=state.short_of_memory or _ran_short(found),
        idle=_was_idle(found),
    )
    return fit.sbatch_flags(used)
