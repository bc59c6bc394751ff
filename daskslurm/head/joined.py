"""What only the head of a job that joins does: it reports to the cluster's head, and leaves when it is told to."""

from daskslurm import text
from daskslurm.errors import DaskSlurmError, Status
from daskslurm.head import endings, events
from daskslurm.head.actions import AnswerRequest, AskAboutCluster, CallCluster, JoinedStep, SetEnding, TellCluster
from daskslurm.head.state import JoinedState, Stage
from daskslurm.protocol import hellos, member, roles
from daskslurm.protocol.message import Message
from daskslurm.report import failures
from daskslurm.slurm.job import SUSPENDED

_USAGE_EVERY = 5.0


def on_event(step: JoinedStep, event: events.Event) -> None:
    state = step.state
    match event:
        case events.Began():
            step.do(CallCluster())
        case events.Tick() if not state.shutdown.decided:
            _tick(step)
        case events.ClusterMessage(message):
            _on_cluster_message(step, message)
        case events.ClusterLost(how):
            _cluster_lost(step, how)
        case events.ClusterDescribed(job) if job and job.state in SUSPENDED:
            state.cluster_heard_at, state.cluster_suspended = step.now, True
        case events.Requested(connection, hello):
            if isinstance(hello, hellos.Down) and state.stage is Stage.RUNNING:
                step.do(TellCluster(member.RequestDrain()))
            elif isinstance(hello, hellos.Down):
                endings.end(step, Status.OK, hello.reason)
            answer = hellos.Answer(
                restarts=state.restarts.total(), lost=dict(state.left_out), stopping=state.shutdown.decided
            )
            step.do(AnswerRequest(connection, answer))


def _on_cluster_message(step: JoinedStep, message: Message) -> None:
    state = step.state
    state.cluster_heard_at = step.now
    if state.cluster_suspended:  # The cluster's clock has stood still, and this job's has not.
        state.cluster_suspended = False
        send_time_left(step)
    match message:
        case member.Welcome():
            state.welcome, state.token = message, message.token
            send_time_left(step)
            state.arrived(Stage.CONNECTING, state.head)
        case roles.Verified(findings, _, outward):
            state.startup.findings, state.startup.outward = findings, outward
            state.arrived(Stage.PROVING, state.head)
        case member.ClusterEnding(value):
            step.do(SetEnding(value, ""))
        case member.Dismiss(reason, fix):
            state.dismissed = True
            if fix:
                endings.fail_head(step, DaskSlurmError(reason, fix))
            else:
                endings.end(step, Status.OK, f"left the cluster: {reason}")


def _cluster_id(state: JoinedState) -> str:
    assert state.request.joins
    return state.request.joins.job


def _cluster_lost(step: JoinedStep, how: str) -> None:
    if not step.state.dismissed:
        step.state.cluster_lost = True
        job = _cluster_id(step.state)
        cause = f"the cluster of job {job} is lost: {how}"
        endings.fail_head(step, DaskSlurmError(cause, f"see `daskslurm status {job}`", Status.DIED))


def send_time_left(step: JoinedStep, must_leave: str = "") -> None:
    if limit := step.state.limit:
        step.do(TellCluster(member.TimeLeft(limit.length, limit.seconds_left(step.now), must_leave)))


def begin_serving(step: JoinedStep) -> None:
    state, proof = step.state, step.state.startup.proof
    scheduler_end = state.networks[0].scheduler
    assert scheduler_end
    workers = [worker for node in state.planned() for worker in node.workers]
    threads = sum(worker.threads for worker in workers)
    memory = sum(worker.memory for worker in workers)
    warnings = (*proof.warnings, *state.network_warnings)
    verified = member.JobVerified(
        scheduler_end, len(workers), threads, memory, proof.transport, warnings, *state.held()
    )
    step.do(TellCluster(verified))
    step.enter(Stage.RUNNING, set())
    state.ready_at = step.now
    state.reported_workers = len(workers)
    size = f"{text.count(len(workers), 'worker')} on {text.count(len(state.planned()), 'node')}"
    step.say(*(f"WARNING: {warning}" for warning in text.few(proof.warnings, 3)))
    took = text.duration(state.age + step.now)
    step.say(f"joined the cluster of job {_cluster_id(state)} in {took}: {size}, {proof.transport}")


def _tick(step: JoinedStep) -> None:
    state, timeout = step.state, step.state.settings.node_timeout
    silence = step.now - state.cluster_heard_at if state.welcome else 0
    if silence > timeout:
        _cluster_lost(step, f"its head has been silent for {text.duration(timeout)}")
        return
    if silence > timeout / 2 and step.now > state.asked_slurm_at + timeout / 4:  # Its job may be suspended.
        state.asked_slurm_at = step.now
        step.do(AskAboutCluster())
    if state.stage is Stage.RUNNING:
        _report_closed_workers(step)
        if step.now >= state.usage_sent_at + _USAGE_EVERY:
            send_usage(step)


def _report_closed_workers(step: JoinedStep) -> None:
    by_node = step.state.open_workers()
    workers = [worker for node in by_node for worker in node]
    if len(workers) != step.state.reported_workers:
        step.state.reported_workers = len(workers)
        threads, memory = sum(one.threads for one in workers), sum(one.memory for one in workers)
        step.do(TellCluster(member.Shrunk(len(by_node), len(workers), threads, memory)))


def send_usage(step: JoinedStep) -> None:
    step.state.usage_sent_at = step.now
    if reports := [node.usage for node in step.state.nodes.values() if node.usage]:
        fullest = max(reports, key=lambda one: one.fullness)
        total = roles.WorkerUsage(sum(one.cpu_seconds for one in reports), fullest.peak_memory, fullest.memory_limit)
        step.do(TellCluster(member.JobUsage(total)))


def send_stopping(step: JoinedStep) -> None:
    """Tell the cluster why this job stops, unless the cluster has asked for that."""
    if step.state.dismissed:
        return
    if ending := step.state.shutdown.ending:
        step.do(TellCluster(member.JobStopping(ending.reason, "", ending.preempted)))
    else:
        root = failures.rank(step.state.shutdown.failures)[0]
        step.do(TellCluster(member.JobStopping(f"{text.hosts(root.hosts)}: {root.first.cause}", root.first.fix)))
