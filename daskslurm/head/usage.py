"""How much of its job a cluster has used, and what the next job should ask for."""

import math
from typing import Any

from daskslurm.errors import Status
from daskslurm.head.autoscale.state import Job
from daskslurm.head.state import ClusterState, HeadState
from daskslurm.plan import fit

# Shorter runs are mostly start-up, and say nothing of the job's size.
_HINT_AFTER = 60.0


def figures(state: HeadState, now: float) -> dict[str, Any]:
    """Return the `usage` of summary.json. A job that has joined a cluster has no scheduler and no command."""
    assert state.plan and state.ready_at is not None
    cluster = state if isinstance(state, ClusterState) else None
    total = cluster.journal.so_far() if cluster and cluster.journal.stored else None
    history = cluster.autoscale.history if cluster else []
    joined = [job for job in history if job.capacity]
    served = now - state.ready_at
    own = {name: node.usage for name, node in state.nodes.items() if node.usage and name in state.plan.nodes}
    theirs = [job.usage for job in joined if job.usage]
    cpu_seconds = sum(one.cpu_seconds for name, one in own.items() if state.is_member(name))
    cpu_seconds += sum(one.cpu_seconds for one in theirs)
    threads = sum(worker.threads for node in state.planned() for worker in node.workers)
    thread_seconds = threads * served + sum(_thread_seconds(job, now) for job in joined)
    fullest = max([*own.values(), *theirs], key=lambda one: one.fullness, default=None)
    found = {
        "ready_seconds": cluster.ready.seconds if cluster and cluster.ready else round(state.age + state.ready_at, 2),
        "served_seconds": served,
        "threads": round(thread_seconds / max(served, 1)) if joined else threads,  # on average
        "cpu_use": cpu_seconds / thread_seconds if own and thread_seconds and served > 1 else None,
        "thread_use": min(1, (total.of_nodes("busy") + total.of_nodes("actors")) / thread_seconds)
        if total and thread_seconds
        else None,
        "peak_worker_memory": fullest.peak_memory if fullest else None,
        "worker_memory_limit": fullest.memory_limit if fullest else None,
        "spilled_bytes": int(max(total.of_nodes("spilled"), total.of_nodes("on_disk"))) if total else None,
        "gpu_use": round(total.of_nodes("gpu_busy") / gpus, 3) if total and (gpus := total.of_nodes("gpus")) else None,
        "peak_command_memory": (cluster.command.peak_memory or None) if cluster else None,
        "peak_scheduler_memory": total.scheduler_memory if total else None,
        "tasks": int(total.of_tasks("done") + total.of_tasks("failed")) if total else None,
        "clients": total.clients if total else None,
        "restarts": dict(state.restarts.most_common()),
    }
    if history:
        first = 0 if state.settings.outside_slurm else len(state.nodes) * (state.age + now)
        found["further_jobs"] = len(history)
        found["node_seconds"] = first + sum(job.nodes * job.held_for(now) for job in history)
    died_of_memory = bool(state.memory_deaths or (cluster and cluster.command.out_of_memory))
    flags = _flags(cluster, found) if cluster and not died_of_memory else None
    return found | {"hint": hint(found, died_of_memory), "sbatch_flags": flags}


def _thread_seconds(job: Job, now: float) -> float:
    assert job.admitted_at is not None
    return job.admitted_threads * max(0, min(job.ended_at or now, now) - job.admitted_at)


def _fullness(found: dict[str, Any]) -> float:
    return float((found["peak_worker_memory"] or 0) / (found["worker_memory_limit"] or math.inf))


def _ran_short(found: dict[str, Any]) -> bool:
    return _fullness(found) > 0.9 or (found["spilled_bytes"] or 0) > (found["worker_memory_limit"] or math.inf)


def _was_idle(found: dict[str, Any]) -> bool:
    busiest = max(found["cpu_use"] or 0, found["gpu_use"] or 0, found["thread_use"] or 0)
    measured = None not in (found["cpu_use"], found["thread_use"]) and found["served_seconds"] > _HINT_AFTER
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
    """Return sbatch's flags for a job that would fit, or None unless the run shows all that the work needs."""
    reports = [node.usage for node in state.members() if node.usage]
    if state.settings.outside_slurm or state.autoscale.history or state.left_out or len(reports) < len(state.members()):
        return None
    if not (found["clients"] and found["peak_worker_memory"]):
        return None
    ending = state.shutdown.ending
    completed = ending and ending.status == Status.OK and (state.command.status == 0 or not state.request.command)
    if state.stopping and not completed and (state.request.command or not ending):
        return None
    threads = max(sum(worker.threads for worker in node.workers) for node in state.planned())
    used = fit.Used(
        nodes=len(state.facts()),
        cpus=max(node.cpus for node in state.facts()),
        gpus=max(sum(bool(worker.gpu) for worker in node.workers) for node in state.planned()),
        workers=max(len(node.workers) for node in state.planned()),
        memory=max(node.memory for node in state.facts()),
        worker_memory=found["peak_worker_memory"],
        head_memory=found["peak_scheduler_memory"] + state.command.peak_memory,
        program_memory=state.journal.so_far().program_memory * threads,
        node_memory=max(report.node_memory for report in reports),
        seconds=found["ready_seconds"] + found["served_seconds"] if completed else None,
        short_of_memory=_ran_short(found),
        idle=_was_idle(found),
    )
    return fit.sbatch_flags(used)
