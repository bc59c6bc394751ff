"""Stopping in order, once the cause is final: the command, then the nodes, then their clean-up."""

from dataclasses import replace
from typing import Any

from daskslurm import text
from daskslurm.errors import Status
from daskslurm.head import fabric, joined, journal, usage
from daskslurm.head.actions import (
    ClusterStep,
    Exit,
    Finish,
    JoinedStep,
    Send,
    Step,
    StopCommand,
    TellCluster,
    TellLauncher,
    Withdraw,
)
from daskslurm.head.autoscale import leaving, status
from daskslurm.head.state import ClusterState, HeadState, JoinedState, Node, Stage
from daskslurm.process.optional import optional
from daskslurm.protocol.agent import Stop, Stopped
from daskslurm.protocol.launcher import Stopping
from daskslurm.protocol.member import JobStopped
from daskslurm.protocol.session import longest_silence
from daskslurm.report import failures, findings
from daskslurm.report.conclusion import CLEAN_UP_TIMEOUT
from daskslurm.report.failures import Group
from daskslurm.report.usage import usage_rows
from daskslurm.rundir.records import Failure, Outcome, Phase, Purpose

_STOP_TIMEOUT = 8.0
_MOST_ERRORS = 3


def begin(step: Step) -> None:
    """Stop the command first, so that it can still use the cluster as it ends."""
    state = step.state
    step.enter(Stage.STOPPING_COMMAND, {state.head})
    step.do(TellLauncher(Stopping()))
    if isinstance(step, JoinedStep):
        joined.send_stopping(step)
    if isinstance(state, ClusterState) and state.ready:
        step.do(Withdraw(state.ready))
    step.do(StopCommand())


def command_stopped(step: Step, ignored_sigterm: bool) -> None:
    state = step.state
    if ignored_sigterm:
        state.shutdown.notes.append("the command ignored SIGTERM, and was killed")
    state.shutdown.served_until = step.now
    step.enter(Stage.STOPPING_NODES, {node.name for node in state.members() if node.linked and not node.stopped})
    if isinstance(step, ClusterStep):
        leaving.dismiss_all(step, f"the cluster of job {state.request.job} has stopped")
    root = _root_cause(state)
    # Nodes that only seem lost are told too.
    step.actions += [Send(node.name, _stop_message(state, root, node.name)) for node in state.members()]


def nodes_were_told(state: HeadState) -> bool:
    return state.stopping and state.stage is not Stage.STOPPING_COMMAND


def stop_message(state: HeadState, node: str) -> Stop:
    return _stop_message(state, _root_cause(state), node)


def _stop_message(state: HeadState, root: Group | None, node: str) -> Stop:
    quiet = not root or node in root.hosts or _is_the_commands(state, root)
    scheduler_lost = isinstance(state, JoinedState) and state.cluster_lost
    return Stop(failures.short_notice(root) if root and not quiet else "", gently=not scheduler_lost)


def _root_cause(state: HeadState) -> Group | None:
    return failures.rank(state.shutdown.failures)[0] if state.shutdown.failures else None


def _is_the_commands(state: HeadState, root: Group) -> bool:
    return isinstance(state, ClusterState) and root.first.consequence and root.first.status == state.command.status


def node_stopped(step: Step, node: Node, message: Stopped) -> None:
    node.stopped = message
    if step.state.stage is Stage.STOPPING_NODES:
        step.state.awaited.discard(node.name)


def _is_overdue(step: Step, node: Node) -> bool:
    state = step.state
    if state.stage is Stage.CLEANING_UP:
        return step.now >= state.stage_began + CLEAN_UP_TIMEOUT
    if state.shutdown.ending and state.shutdown.ending.status == Status.OK and state.shutdown.signalled_at is None:
        # A node that never hears of a success would take the head for lost, so an outage gets its usual time.
        # After a stop signal, SIGKILL is too near for that.
        if node.reached_at is None:
            return step.now > node.heard_at + longest_silence(state.settings.node_timeout)
        return step.now >= node.reached_at + _STOP_TIMEOUT
    return step.now >= state.stage_began + _STOP_TIMEOUT


def advance(step: Step) -> None:
    state = step.state
    while state.stage in (Stage.STOPPING_NODES, Stage.CLEANING_UP):
        if not all(_is_overdue(step, state.nodes[name]) for name in state.awaited):
            return
        if state.stage is Stage.STOPPING_NODES:
            figures_to_come = isinstance(state, ClusterState) and state.autoscale.links  # from further jobs
            if figures_to_come and step.now < state.stage_began + _STOP_TIMEOUT:
                return
            _finish(step)
            step.enter(Stage.CLEANING_UP, {node.name for node in state.members() if node.stopped and node.linked})
        else:
            step.enter(Stage.DONE, set())
            step.do(Exit())


def _finish(step: Step) -> None:
    state, notes, root = step.state, step.state.shutdown.notes, _root_cause(step.state)
    by_node = [(node.name, note) for node in state.members() if node.stopped for note in node.stopped.notes]
    by_node += [(name, "the agent did not stop when asked") for name in sorted(state.awaited)]
    notes += [f"{hosts}: {note}" for hosts, note in text.fold(by_node)]
    summary, counters = _summarise(step)
    outcome = _outcome(state, root, counters)
    alarms = counters.alarms if counters else []
    if root or outcome.failures:
        notes += [f"network errors rose: {alarm}" for alarm in alarms[:3]]
    if outcome.failures:
        notes += state.memory_deaths
        if root and _is_the_commands(state, root) and isinstance(state, ClusterState):
            notes[:0] = _why_command_failed(state)
    if isinstance(step, ClusterStep):
        journal.store(step)
        status.store(step, at_once=True)
    elif isinstance(step, JoinedStep):
        with optional("summing up the job", step.warn):
            joined.send_usage(step)
        step.do(TellCluster(JobStopped(outcome, summary.get("fabric"), tuple(alarms))))
    lost = root.first.host if root and state.nodes[root.first.host].lost_at is not None else ""
    record = {"status": outcome.status, "reason": outcome.reason, **summary} if summary else None
    step.do(Finish(replace(outcome, notes=tuple(notes), lines=tuple(state.shutdown.lines)), record, lost))


def _why_command_failed(state: ClusterState) -> list[str]:
    """Return what may explain the command's failure: the latest tasks that failed, or its call of `Client`."""
    total = state.journal.so_far()
    if (call := state.startup.script.local_client) and not total.clients:
        return [f"{call}; if that raised a ValueError, write Client() with no arguments, since the cluster exists"]
    errors = [error for error in total.errors.values() if error.key][-_MOST_ERRORS:]
    return [f"on {error.node}, task {error.key} failed with {error.exception}" for error in errors]


def _summarise(step: Step) -> tuple[dict[str, Any], fabric.Fabric | None]:
    """Return the sections of summary.json and the error counters, and add their lines to the job log."""
    state, counters = step.state, None
    summary: dict[str, Any] = {}
    found: list[findings.Finding] = []
    if not state.plan or state.request.purpose is not Purpose.UP or state.settings.dry_run:
        return summary, counters
    with optional("comparing the error counters", step.warn):
        counters = fabric.of_cluster(state)
        summary["fabric"] = counters.record
    if state.ready_at is not None:
        with optional("summing up the job", step.warn):
            summary["usage"] = usage.figures(state, state.shutdown.served_until)
            if isinstance(state, ClusterState):
                found = findings.find(state.journal.so_far(), bool(state.request.command))
            rows = usage_rows(summary["usage"] | ({"hint": ""} if found else {}))
            state.shutdown.lines += [f"{label}: {line}" for label, line in rows]
        state.shutdown.lines += counters.lines if counters else []
    for first in found[:1]:
        state.shutdown.lines += [f"finding: {first.text}", f"  fix: {first.fix}"]
        state.shutdown.lines.append(f"  more: daskslurm report {state.request.job}")
    return summary, counters


def _outcome(state: HeadState, root: Group | None, counters: fabric.Fabric | None) -> Outcome:
    if root:
        if _is_the_commands(state, root) and root.first.status == Status.REQUEUE:
            spent, most = state.request.restarts, state.settings.max_requeues
            if spent < most:
                return Outcome(root.first.status, f"the command asked for requeue {spent + 1} of {most}", requeue=True)
            if most:
                state.shutdown.notes.append(f"not requeued: all {most} of --max-requeues are spent")
            else:
                state.shutdown.notes.append("if work is left, run it again; --max-requeues does so on this status")
        return Outcome(root.first.status, root.first.cause, failures=tuple(state.shutdown.failures))
    ending = state.shutdown.ending
    assert ending
    succeeded = isinstance(state, ClusterState) and ending.status == state.command.status == Status.OK
    if succeeded and counters and counters.alarms and state.settings.fabric_check == "fail":
        cause, fix = "network error counters rose", "check the results, and show these counters to your administrators"
        blamed = tuple(Failure(node, Phase.RUNNING, cause, fix, Status.FABRIC) for node in counters.alarming_nodes)
        return Outcome(int(Status.FABRIC), cause, failures=blamed)
    return Outcome(int(ending.status), ending.reason)
