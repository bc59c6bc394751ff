"""How a run ends, and what a node's trouble means: a failure, or with --min-nodes a smaller cluster."""

from collections.abc import Collection

from daskslurm import text
from daskslurm.errors import DaskSlurmError, Status
from daskslurm.head.actions import Send, Step
from daskslurm.head.state import ClusterState, Ending, HeadState
from daskslurm.protocol.agent import Stop
from daskslurm.protocol.roles import DropWorkers
from daskslurm.rundir.records import Failure

# This is long enough to hear of nodes that fail alike, and of the cause behind a consequence.
_WAIT_FOR_MORE_FAILURES = 0.3


def has_root_cause(state: HeadState) -> bool:
    return bool(state.shutdown.ending) or not all(failure.consequence for failure in state.shutdown.failures)


def end(step: Step, status: int, reason: str) -> None:
    """End the run with no failure. That explains failures which may be its consequences, unless it is a success."""
    state = step.state
    if not has_root_cause(state) and not (status == Status.OK and state.shutdown.failures):
        overrule(step, Ending(int(status), reason))


def overrule(step: Step, ending: Ending) -> None:
    """End the run, and drop the failures that have been recorded."""
    shutdown = step.state.shutdown
    if not step.state.stopping:
        shutdown.ending = ending
        shutdown.failures = []
        shutdown.decided_at = step.now


def fail_head(step: Step, error: DaskSlurmError, consequence: bool = False) -> None:
    _record_failure(step, step.state.head, error, consequence)


def fail_nodes(
    step: Step, errors: dict[str, DaskSlurmError], consequence: bool = False, tail: tuple[str, ...] = ()
) -> None:
    """Go on without these nodes if the cluster can spare them, and otherwise fail the run."""
    state = step.state
    errors = {name: error for name, error in errors.items() if state.is_member(name)}
    if state.shutdown.decided or not can_spare(state, errors):
        for name, error in errors.items():
            _record_failure(step, name, error, consequence, tail)
        return
    for name, error in errors.items():
        _leave_out(step, name, error.cause)
    for hosts, cause in text.fold({name: error.cause for name, error in errors.items()}):
        step.warn(f"going on without {hosts}: {cause}")


def _record_failure(
    step: Step, node: str, error: DaskSlurmError, consequence: bool, tail: tuple[str, ...] = ()
) -> None:
    state, shutdown = step.state, step.state.shutdown
    if state.stopping or shutdown.ending:
        return
    time = state.request.created + state.age + step.now  # All nodes' failures go by the head's clock.
    shutdown.failures.append(Failure(node, state.phase, error.cause, error.fix, error.status, consequence, time, tail))
    if not shutdown.decided:
        shutdown.decided_at = step.now


def is_final(step: Step) -> bool:
    shutdown = step.state.shutdown
    if shutdown.decided_at is None or shutdown.asking_slurm:
        return False
    return bool(shutdown.ending) or step.now >= shutdown.decided_at + _WAIT_FOR_MORE_FAILURES


def can_spare(state: HeadState, nodes: Collection[str]) -> bool:
    going = {name for name in nodes if state.is_member(name)}
    if state.head in going:
        return False
    if isinstance(state, ClusterState) and state.command.status == Status.OK:  # The work is done.
        return True
    left = len(state.nodes) - len(state.left_out) - len(going)
    return bool(state.settings.min_nodes and left >= state.settings.min_nodes)


def _leave_out(step: Step, name: str, cause: str) -> None:
    state = step.state
    state.left_out[name] = cause
    state.awaited.discard(name)
    step.do(Send(name, Stop("the cluster goes on without this node")))
    if state.plan and name in state.plan.nodes:
        step.tell_scheduler(DropWorkers(tuple(worker.name for worker in state.plan.nodes[name].workers)))
