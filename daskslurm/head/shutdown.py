"""Stopping in order, once the verdict is final: the command, then the nodes, then their clean-up."""

from dataclasses import replace
from typing import Any

from daskslurm import text
from daskslurm.errors import Status
from daskslurm.head import fabric, joined, usage
from daskslurm.head.actions import Exit, Finish, Send, Step, StopCommand, TellCluster, TellLauncher, Withdraw
from daskslurm.head.elastic import leaving, rows
from daskslurm.head.state import ClusterState, Node, NodeState, Stage
from daskslurm.protocol.agent import Stop, Stopped
from daskslurm.protocol.launcher import Stopping
from daskslurm.protocol.member import Left
from daskslurm.protocol.session import longest_silence
from daskslurm.report import failures
from daskslurm.report.conclusion import CLEAN_UP_DEADLINE
from daskslurm.report.failures import Group
from daskslurm.report.usage import usage_rows
from daskslurm.rundir.records import Failure, Outcome, Phase, Purpose

_STOP_DEADLINE = 8.0


def begin(step: Step) -> None:
    """The command goes first, so that it can still use the cluster as it ends."""
    state = step.state
    step.enter(Stage.STOPPING_COMMAND, {state.head})
    step.do(TellLauncher(Stopping()))
    if state.request.joins and not state.dismissed:
        step.do(TellCluster(joined.quitting(state)))
    if state.ready:
        step.do(Withdraw(state.ready))
    step.do(StopCommand())


def command_stopped(step: Step, ignored_sigterm: bool) -> None:
    state = step.state
    if ignored_sigterm:
        state.notes.append("the command ignored SIGTERM, and was killed")
    state.served = step.now - (state.ready_at or 0)
    linked = [node for node in state.members() if node.linked]
    step.enter(Stage.STOPPING_NODES, {node.name for node in linked if not node.stopped})
    leaving.dismiss_all(step, f"the cluster of job {state.request.job} has stopped")
    root = _root_cause(state)
    for node in linked:
        node.state = NodeState.DRAINING
    # Those that only seem lost are told too.
    step.actions += [Send(node.name, _stop_message(state, root, node.name)) for node in state.members()]


def nodes_were_told(state: ClusterState) -> bool:
    return state.stopping and state.stage is not Stage.STOPPING_COMMAND


def stop_message(state: ClusterState, node: str) -> Stop:
    return _stop_message(state, _root_cause(state), node)


def _stop_message(state: ClusterState, root: Group | None, node: str) -> Stop:
    quiet = not root or node in root.hosts or _is_the_commands(state, root)
    return Stop(failures.pointer(root) if root and not quiet else "", gently=not state.cluster_lost)


def _root_cause(state: ClusterState) -> Group | None:
    return failures.rank(state.verdict.failures)[0] if state.verdict.failures else None


def _is_the_commands(state: ClusterState, root: Group) -> bool:
    return root.first.consequence and root.first.status == state.command_status


def node_stopped(step: Step, node: Node, message: Stopped) -> None:
    node.stopped = message
    if step.state.stage is Stage.STOPPING_NODES:
        step.state.awaited.discard(node.name)


def _is_overdue(step: Step, node: Node) -> bool:
    state = step.state
    if state.stage is Stage.CLEANING_UP:
        return step.now >= state.stage_began + CLEAN_UP_DEADLINE
    if state.verdict.ending and state.verdict.ending.status == Status.OK and state.stop_signal_at is None:
        # A node that never hears of a success would take the head for lost, so an outage gets its usual time.
        # After a stop signal, SIGKILL is too near for that.
        if node.reached_at is None:
            return step.now > node.heard_at + longest_silence(state.settings.node_timeout)
        return step.now >= node.reached_at + _STOP_DEADLINE
    return step.now >= state.stage_began + _STOP_DEADLINE


def advance(step: Step) -> None:
    state = step.state
    while state.stage in (Stage.STOPPING_NODES, Stage.CLEANING_UP):
        if not all(_is_overdue(step, state.nodes[name]) for name in state.awaited):
            return
        if state.stage is Stage.STOPPING_NODES:
            if state.elastic.links and step.now < state.stage_began + _STOP_DEADLINE:  # for their figures
                return
            _finish(step)
            step.enter(Stage.CLEANING_UP, {node.name for node in state.members() if node.stopped and node.linked})
        else:
            step.enter(Stage.DONE, set())
            step.do(Exit())


def _finish(step: Step) -> None:
    state, root = step.state, _root_cause(step.state)
    told = [(node.name, note) for node in state.members() if node.stopped for note in node.stopped.notes]
    told += [(name, "the agent did not stop when asked") for name in sorted(state.awaited)]
    state.notes += [f"{hosts}: {note}" for hosts, note in text.fold(told)]
    if root:
        outcome = Outcome(root.first.status, root.first.cause, failures=tuple(state.verdict.failures))
    else:
        assert state.verdict.ending
        outcome = Outcome(int(state.verdict.ending.status), state.verdict.ending.reason)
    record, alarms = None, list[str]()
    if state.plan and state.request.purpose is Purpose.UP and not state.settings.dry_run:
        outcome, record, alarms = _summarise(state, outcome)
    if root and _is_the_commands(state, root) and outcome.status == Status.REQUEUE:
        outcome = _requeue(state, outcome)
    if outcome.failures:
        state.notes += state.explanations
    if record:
        record = {"status": outcome.status, "reason": outcome.reason, **record}
    lost = root.first.host if root and state.nodes[root.first.host].lost_at is not None else ""
    rows.store(step, at_once=True)
    if state.request.joins:
        joined.tell_usage(step)
        step.do(TellCluster(Left(outcome, record and record["fabric"], tuple(alarms))))
    step.do(Finish(replace(outcome, notes=tuple(state.notes), lines=tuple(state.lines)), record, lost))


def _summarise(state: ClusterState, outcome: Outcome) -> tuple[Outcome, dict[str, Any], list[str]]:
    assert state.plan
    reports = {node.name: node.stopped for node in state.members() if node.stopped}
    counters = fabric.judge(list(state.plan.nodes), reports, state.settings.fabric_check)
    counters = fabric.with_jobs(counters, {job.id: job.left for job in state.elastic.history if job.capacity})
    record: dict[str, Any] = {"fabric": counters.record}
    if state.ready_at is not None:
        record["usage"] = figures = usage.figures(state, state.ready_at + state.served)
        state.lines += [*(f"{label}: {line}" for label, line in usage_rows(figures)), *counters.lines]
    if (
        counters.alarms
        and outcome.status == state.command_status == Status.OK
        and state.settings.fabric_check == "fail"
    ):
        cause, fix = "network error counters rose", "check the results, and show these counters to your administrators"
        blamed = tuple(Failure(node, Phase.RUNNING, cause, fix, Status.FABRIC) for node in counters.alarming_nodes)
        outcome = Outcome(int(Status.FABRIC), cause, failures=blamed)
    if outcome.failures:
        state.notes += [f"network errors rose: {alarm}" for alarm in counters.alarms[:3]]
    return outcome, record, counters.alarms


def _requeue(state: ClusterState, outcome: Outcome) -> Outcome:
    spent, most = state.request.restarts, state.settings.max_requeues
    if spent < most:
        return Outcome(outcome.status, f"the command asked for requeue {spent + 1} of {most}", requeue=True)
    if most:
        state.notes.append(f"not requeued: all {most} of --max-requeues are spent")
    return outcome
