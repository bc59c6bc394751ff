"""Whether each node's agent is there: joining, hanging up, falling silent and being signalled."""

import math
import signal

from daskslurm import text
from daskslurm.errors import DaskSlurmError, Status
from daskslurm.head import endings, shutdown, time_limit
from daskslurm.head.actions import AskSlurm, Send, SignalCommand, Step
from daskslurm.head.state import ClusterState, Node
from daskslurm.process import signals
from daskslurm.protocol import message
from daskslurm.protocol.agent import Stop
from daskslurm.protocol.launcher import TasksEnded
from daskslurm.protocol.session import longest_silence
from daskslurm.report import deaths

# Slurm signals a job's nodes one after another. A node signalled longer ago than this was signalled alone.
_SIGNAL_SPREAD = 2.0
_LOST_FIX = f"{deaths.ASK_ADMINISTRATORS}; --min-nodes with sbatch's --no-kill goes on without one"


def another_release(who: str) -> DaskSlurmError:
    cause = f"{who} runs another release of daskslurm than the head"
    return DaskSlurmError(cause, "use one Python environment on all hosts, and do not upgrade it while a job starts")


def agent_linked(step: Step, name: str, protocol: int) -> None:
    state = step.state
    if not state.is_member(name):
        step.do(Send(name, Stop("the cluster has gone on without this node")))
        return
    if shutdown.nodes_were_told(state):
        step.do(Send(name, shutdown.stop_message(state, name)))
        return
    node = state.nodes[name]
    node.linked, node.heard_at = True, step.now
    if protocol != message.VERSION:
        endings.fail_nodes(step, {name: another_release("this node")})


def heartbeat(step: Step, node: Node, on_workers_network: bool) -> None:
    if not on_workers_network:
        node.heard_at = step.now
        if shutdown.nodes_were_told(step.state) and node.linked and node.reached_at is None:
            node.reached_at = step.now
    elif node.heard_on_network_at is not None:
        node.heard_on_network_at = step.now


def disconnected(step: Step, node: Node) -> None:
    if node.linked and not node.stopped:
        _lose(step, {node.name: DaskSlurmError("the agent died, or its node did", _LOST_FIX, Status.DIED)})
    _unlink(step, node)


def tasks_ended(step: Step, report: TasksEnded) -> None:
    """Handle srun's report of dead agents. A killed agent's connection may only seem broken."""
    nodes = [step.state.nodes[name] for name in report.nodes if step.state.is_member(name)]
    absent = [node for node in nodes if node.lost_at is None and not node.stopped]
    _lose(step, {node.name: deaths.agent_ended(report.end, joined=bool(node.facts)) for node in absent})
    for node in absent:
        _unlink(step, node)


def _lose(step: Step, errors: dict[str, DaskSlurmError]) -> None:
    for name in errors:
        step.state.nodes[name].lost_at = step.now
    endings.fail_nodes(step, errors)


def _unlink(step: Step, node: Node) -> None:
    node.linked = False
    if shutdown.nodes_were_told(step.state):
        step.state.awaited.discard(node.name)


def _silence(step: Step, node: Node) -> float:
    return step.now - (
        node.heard_at if node.heard_on_network_at is None else min(node.heard_at, node.heard_on_network_at)
    )


def check_silences(step: Step) -> None:
    state, timeout = step.state, step.state.settings.node_timeout
    watched = [node for node in state.members() if node.linked and node.name != state.head and node.lost_at is None]
    silent = [node for node in watched if _silence(step, node) > longest_silence(timeout)]
    if not silent:
        return
    errors = {node.name: _cut_off(step, node) for node in silent}
    if not endings.can_spare(state, errors) and _all_are_falling_silent(step):
        if len(silent) < len(watched):  # The rest may yet be heard again.
            return
        endings.fail_head(step, errors[silent[0].name])
    else:
        endings.fail_nodes(step, errors)
    for node in silent:
        node.lost_at = step.now
        if step.now - node.heard_at > timeout / 2:  # Otherwise its first link still works, and can tell it to stop.
            _unlink(step, node)


def _all_are_falling_silent(step: Step) -> bool:
    """Return whether it is the head that is cut off. The other nodes then time out a little apart."""
    state, timeout = step.state, step.state.settings.node_timeout
    others = [
        node
        for node in state.nodes.values()
        if node.name != state.head
        and (state.is_member(node.name) or (node.lost_at is not None and step.now - node.lost_at < timeout / 2))
    ]
    return len(others) > 1 and all(node.facts and _silence(step, node) > timeout / 2 for node in others)


def _cut_off(step: Step, node: Node) -> DaskSlurmError:
    timeout, networks = step.state.settings.node_timeout, step.state.networks
    first_link_works = step.now - node.heard_at < timeout / 2
    where = f" on {networks[0]}" if first_link_works and networks else ""
    return DaskSlurmError(
        f"the node died or is cut off: silent{where} for {text.duration(timeout)}", _LOST_FIX, Status.DIED
    )


def job_signalled(step: Step, number: int) -> None:
    """Handle a signal to the head or to the launcher."""
    state = step.state
    if number in signals.WARNINGS:
        time_limit.announce_end(step, f"{signal.Signals(number).name} was received")
        if isinstance(state, ClusterState) and state.request.command:
            # One signal to the job may reach the launcher and every agent.
            last = state.command.signalled_at.get(number, -math.inf)
            if step.now - last >= _SIGNAL_SPREAD:
                state.command.signalled_at[number] = step.now
                step.do(SignalCommand(number))
        return
    repeated = state.shutdown.signalled_at is not None and step.now - state.shutdown.signalled_at < _SIGNAL_SPREAD
    state.shutdown.signalled_at = step.now
    if number == signal.SIGINT:
        endings.end(step, Status.INTERRUPTED, "interrupted")
    elif not (repeated or state.stopping or state.shutdown.asking_slurm or endings.has_root_cause(state)):
        state.shutdown.asking_slurm = True
        step.do(AskSlurm(about_sigterm=True))


def agent_signalled(step: Step, node: Node, number: int) -> None:
    if number in signals.WARNINGS:
        job_signalled(step, number)
    elif not node.signal:
        node.signal = number, step.now


def check_signals(step: Step) -> None:
    for node in step.state.members():
        if not node.signal or step.now - node.signal[1] < _SIGNAL_SPREAD:
            continue
        (number, time), node.signal = node.signal, None
        if step.state.shutdown.signalled_at is None or step.state.shutdown.signalled_at < time - _SIGNAL_SPREAD:
            cause = f"the agent was sent {signal.Signals(number).name}, and the rest of the job was not"
            fix = "use scancel or `daskslurm down` to stop a job"
            endings.fail_nodes(step, {node.name: DaskSlurmError(cause, fix, Status.DIED)})
