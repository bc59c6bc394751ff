"""The head of a job that joins a cluster. It starts, proves and stops its own nodes, and has no scheduler."""

from daskslurm import text
from daskslurm.errors import DaskSlurmError, Status
from daskslurm.head import verdict
from daskslurm.head.actions import SetEnding, Step, TellCluster
from daskslurm.head.state import ClusterState, Stage
from daskslurm.protocol import member, roles
from daskslurm.protocol.message import Message
from daskslurm.report import failures

_USAGE_EVERY = 5.0
_DISMISSAL_DEADLINE = 3.0  # after a drain has closed the workers


def hear(step: Step, message: Message) -> None:
    state = step.state
    state.cluster_heard_at = step.now
    match message:
        case member.Welcome():
            state.welcome, state.token = message, message.token
            tell_clock(step)
            state.arrived(Stage.CALLING, state.head)
        case roles.Verified(findings, _, outward):
            state.findings, state.outward = findings, outward
            state.arrived(Stage.PROVING, state.head)
        case member.ClusterEnding(value):
            step.do(SetEnding(value, ""))
        case member.Dismiss(reason, fix):
            state.dismissed = True
            if fix:
                verdict.blame_head(step, DaskSlurmError(reason, fix))
            else:
                verdict.end(step, Status.OK, f"left the cluster: {reason}")


def lost(step: Step, how: str) -> None:
    state = step.state
    if not state.dismissed and state.request.joins:
        state.cluster_lost = True
        cause = f"the cluster of job {state.request.joins.job} is lost: {how}"
        verdict.blame_head(
            step, DaskSlurmError(cause, f"see `daskslurm status {state.request.joins.job}`", Status.DIED)
        )


def tell_clock(step: Step, must_leave: str = "") -> None:
    allocation = step.state.allocations[step.state.request.job]
    left = None if allocation.ends_at is None else allocation.ends_at - step.now
    step.do(TellCluster(member.Clock(allocation.length, left, must_leave)))


def proven(step: Step) -> None:
    state = step.state
    end = state.networks[0].scheduler
    assert state.request.joins and end
    workers = [worker for node in state.planned() for worker in node.workers]
    threads, memory = sum(one.threads for one in workers), sum(one.memory for one in workers)
    warnings = (*state.proof.warnings, *state.cluster_warnings)
    step.do(TellCluster(member.Proven(end, len(workers), threads, memory, state.proof.transport, warnings)))
    step.enter(Stage.RUNNING, set())
    state.ready_at = step.now
    size = f"{text.count(len(workers), 'worker')} on {text.count(len(state.planned()), 'node')}"
    step.say(*(f"WARNING: {warning}" for warning in text.few(state.proof.warnings, 3)))
    took = text.duration(state.age + step.now)
    step.say(f"joined the cluster of job {state.request.joins.job} in {took}: {size}, {state.proof.transport}")


def tick(step: Step) -> None:
    state, timeout = step.state, step.state.settings.node_timeout
    if state.welcome and step.now > state.cluster_heard_at + timeout:
        lost(step, f"its head has been silent for {text.duration(timeout)}")
    elif state.stage is Stage.RUNNING and not any(node.has_nannies for node in state.members()):
        state.starving_since = state.starving_since or step.now
        if step.now > state.starving_since + _DISMISSAL_DEADLINE:
            verdict.end(step, Status.OK, "a client closed its workers")
    elif state.stage is Stage.RUNNING and step.now >= state.usage_told_at + _USAGE_EVERY:
        tell_usage(step)


def tell_usage(step: Step) -> None:
    step.state.usage_told_at = step.now
    if reports := [node.usage for node in step.state.nodes.values() if node.usage]:
        fullest = max(reports, key=lambda one: one.fullness)
        total = roles.WorkerUsage(sum(one.cpu_seconds for one in reports), fullest.peak_memory, fullest.memory_limit)
        step.do(TellCluster(member.JobUsage(total)))


def quitting(state: ClusterState) -> member.Quitting:
    if ending := state.verdict.ending:
        return member.Quitting(ending.reason, "", ending.reason == "pre-empted")
    root = failures.rank(state.verdict.failures)[0]
    return member.Quitting(f"{text.hosts(root.hosts)}: {root.first.cause}", root.first.fix)
