"""Counting workers' restarts, and telling of them in the job log."""

import signal

from daskslurm import text
from daskslurm.head.actions import ClusterStep, JoinedStep, Step, TellCluster
from daskslurm.protocol.roles import Death, WorkerRestarted
from daskslurm.report import deaths

_MOST_RESTART_LINES = 10
_THREADS_HINT = "a library may not be safe in several threads: NetCDF and HDF5 need --threads-per-worker 1"


def worker_restarted(step: Step, node: str, message: WorkerRestarted) -> None:
    """Record a restart. `node` is empty if the worker is another job's."""
    state, how = step.state, deaths.describe(message.death)
    if deaths.is_out_of_memory(message.death):
        state.memory_deaths[f"{node or message.worker}: a worker {how}; {deaths.MORE_MEMORY}"] = None
        if isinstance(step, ClusterStep):
            step.state.journal.memory_deaths += 1
    if state.shutdown.decided:
        return
    state.restarts[how] += 1
    if isinstance(step, JoinedStep):
        step.do(TellCluster(message))
    line = f"worker {message.worker} {how}; restarting it"
    if message.tasks:
        line += f"; it had {', '.join(text.few(list(message.tasks), 3))}"
    if state.restarts.total() == _MOST_RESTART_LINES:
        line += "; further restarts go to the node logs"
    if state.restarts.total() <= _MOST_RESTART_LINES:
        step.say(line)
    _hint_at_threads(step, node, message.death)


def _hint_at_threads(step: Step, node: str, death: Death) -> None:
    state = step.state
    if death.exit_code not in (-signal.SIGSEGV, -signal.SIGBUS) or _THREADS_HINT in state.warnings:
        return
    planned = state.plan.nodes.get(node) if state.plan else None
    if planned and any(worker.threads > 1 for worker in planned.workers):
        state.warnings.append(_THREADS_HINT)
        step.say(_THREADS_HINT)
