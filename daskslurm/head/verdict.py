"""How a run ends, and what a node's trouble means: a failure, or with --min-nodes a smaller cluster."""

from collections.abc import Collection

from daskslurm import text
from daskslurm.errors import DaskSlurmError, Status
from daskslurm.head.actions import Send, Step
from daskslurm.head.state import ClusterState, Ending, NodeState
from daskslurm.protocol.agent import Stop
from daskslurm.protocol.roles import DropWorkers
from daskslurm.rundir.records import Failure

# Long enough for nodes that fail alike, and for the cause behind a consequence, to be heard.
_SETTLE = 0.3


def has_root_cause(state: ClusterState) -> bool:
    verdict = state.verdict
    return bool(verdict.ending) or not all(failure.consequence for failure in verdict.failures)


def end(step: Step, status: int, reason: str) -> None:
    """An ending that is nobody's failure. It explains whatever fails after it, but a success explains no more."""
    state = step.state
    if not has_root_cause(state) and not (status == Status.OK and state.verdict.failures):
        overrule(step, Ending(int(status), reason))


def overrule(step: Step, ending: Ending) -> None:
    verdict = step.state.verdict
    if not step.state.stopping:
        verdict.ending, verdict.failures, verdict.reached_at = ending, [], step.now


def fail(step: Step, node: str, error: DaskSlurmError, consequence: bool = False, tail: tuple[str, ...] = ()) -> None:
    state, verdict = step.state, step.state.verdict
    if state.stopping or verdict.ending:
        return
    time = state.request.created + state.age + step.now  # one clock for all nodes
    verdict.failures.append(Failure(node, state.phase, error.cause, error.fix, error.status, consequence, time, tail))
    if not verdict.reached:
        verdict.reached_at = step.now


def is_final(step: Step) -> bool:
    verdict = step.state.verdict
    if verdict.reached_at is None or verdict.explaining:
        return False
    return bool(verdict.ending) or step.now >= verdict.reached_at + _SETTLE


def can_spare(state: ClusterState, nodes: Collection[str]) -> bool:
    going = {name for name in nodes if state.is_member(name)}
    if state.head in going:
        return False
    if state.command_status == Status.OK:  # the work is done
        return True
    left = len(state.nodes) - len(state.left_out) - len(going)
    return bool(state.settings.min_nodes and left >= state.settings.min_nodes)


def blame(step: Step, errors: dict[str, DaskSlurmError], consequence: bool = False, tail: tuple[str, ...] = ()) -> None:
    state = step.state
    errors = {name: error for name, error in errors.items() if state.is_member(name)}
    if state.verdict.reached or not can_spare(state, errors):
        for name, error in errors.items():
            fail(step, name, error, consequence, tail)
        return
    for name, error in errors.items():
        _leave_out(step, name, error.cause)
    causes = text.fold({name: error.cause for name, error in errors.items()})
    step.say(*(f"warning: going on without {hosts}: {cause}" for hosts, cause in causes))


def blame_head(step: Step, error: DaskSlurmError) -> None:
    fail(step, step.state.head, error)


def _leave_out(step: Step, name: str, cause: str) -> None:
    state = step.state
    state.left_out[name] = cause
    state.nodes[name].state = NodeState.GONE
    state.awaited.discard(name)
    step.do(Send(name, Stop("the cluster goes on without this node")))
    if state.plan and name in state.plan.nodes:
        step.tell_scheduler(DropWorkers(tuple(worker.name for worker in state.plan.nodes[name].workers)))
