"""The head's one decision: from an event to a changed state and some actions. It reads no clock, file or socket."""

from daskslurm.errors import DaskSlurmError, Status
from daskslurm.head import (
    cluster,
    endings,
    events,
    joined,
    liveness,
    restarts,
    shutdown,
    start_timeout,
    startup,
    time_limit,
)
from daskslurm.head.actions import Action, ClusterStep, JoinedStep, Prepare, Step, Store, TellCluster
from daskslurm.head.events import Event
from daskslurm.head.state import ClusterState, HeadState, Node, Stage
from daskslurm.protocol import agent, launcher, roles
from daskslurm.protocol.message import VERSION, Message, Unknown
from daskslurm.rundir.records import Purpose


def on_event(state: HeadState, event: Event, now: float) -> list[Action]:
    if state.stage is Stage.DONE:
        return []
    step = ClusterStep(state, now) if isinstance(state, ClusterState) else JoinedStep(state, now)
    _on_any_head(step, event)
    if isinstance(step, ClusterStep):
        cluster.on_event(step, event)
    else:
        joined.on_event(step, event)
    startup.advance(step)
    if not state.stopping and endings.is_final(step):
        if state.request.purpose is Purpose.BANDWIDTH and state.plan:  # A bug report needs a failed proof most.
            startup.store_survey(step)
        shutdown.begin(step)
    shutdown.advance(step)
    return step.actions


def next_tick(state: HeadState) -> float:
    """Return the seconds until a `Tick` is due."""
    return 0.05 if state.shutdown.decided and not state.stopping else 0.25


def _on_any_head(step: Step, event: Event) -> None:
    state = step.state
    match event:
        case events.AgentHeartbeat(name, on_workers_network) if state.is_member(name):
            liveness.heartbeat(step, state.nodes[name], on_workers_network)
        case events.AgentMessage(name, message) if state.is_member(name):
            state.nodes[name].heard_at = step.now
            _on_agent_message(step, state.nodes[name], message)
        case events.Tick() if not state.stopping:
            _tick(step)
        case events.Began():
            step.do(Prepare())
            time_limit.begin(step)
        case events.Resumed():
            state.startup.proving = ()
            time_limit.resumed(step)
        case events.Signalled(number) | events.LauncherMessage(launcher.LauncherSignalled(number)):
            liveness.job_signalled(step, number)
        case events.HeadFailed(error):
            endings.fail_head(step, error)
        case events.AgentLinked(name, protocol):
            liveness.agent_linked(step, name, protocol)
        case events.AgentDisconnected(name) if state.is_member(name):
            liveness.disconnected(step, state.nodes[name])
        case events.LauncherLinked(protocol) if protocol != VERSION:
            endings.fail_head(step, liveness.another_release("the launcher"))
        case events.LauncherMessage(launcher.TasksEnded() as report):
            liveness.tasks_ended(step, report)
        case events.LauncherDied():
            fix = "keep `daskslurm up` running, and start it with `exec` in a batch script"
            endings.fail_head(step, DaskSlurmError("the launcher died", fix, Status.DIED))
        case events.Prepared(script, scheduler_file):
            state.startup.script, state.startup.scheduler_file = script, scheduler_file
            state.arrived(Stage.PREPARING, state.head)
        case events.LogsListed(names):
            state.startup.logs_seen, state.startup.logs_listed_at = names, step.now
        case events.UnmanagedFound(names):
            startup.claim_gpus(step, names)
            state.arrived(Stage.CHECKING, state.head)
        case events.SlurmAnswered():
            time_limit.answered(step, event)
        case events.CommandStopped(ignored_sigterm):
            shutdown.command_stopped(step, ignored_sigterm)


def _on_agent_message(step: Step, node: Node, message: Message) -> None:
    state = step.state
    match message:
        case agent.Facts(facts, import_fingerprints):
            node.facts = facts
            state.startup.import_fingerprints |= import_fingerprints
            state.arrived(Stage.GATHERING, node.name)
        case agent.NetworkTried(problem):
            node.network_problem = problem
            node.heard_on_network_at = None if problem else step.now
            state.arrived(Stage.PROBING, node.name)
        case roles.WorkersStarted(spill):
            node.spill = spill
            state.arrived(Stage.STARTING_WORKERS, node.name)
        case agent.PlanAbandoned():
            state.arrived(Stage.ABANDONING_PLAN, node.name)
        case agent.NodeFailed(cause, fix, status, terminated, tail):
            # Some sites signal every process of a job, and a child may die before the head has its own SIGTERM.
            endings.fail_nodes(step, {node.name: DaskSlurmError(cause, fix, status)}, consequence=terminated, tail=tail)
        case agent.AgentSignalled(number):
            liveness.agent_signalled(step, node, number)
        case agent.Stopped():
            shutdown.node_stopped(step, node, message)
        case roles.WorkerRestarted():
            restarts.worker_restarted(step, node.name, message)
        case roles.WorkerClosed(worker):
            node.closed_workers.add(worker)
        case roles.WorkerUsage():
            node.usage = message
        case roles.Warn(line) if line not in state.warnings:  # Every node may send the same.
            state.warnings.append(line)
            step.warn(line)
            if isinstance(step, JoinedStep):
                step.do(TellCluster(message))
        case Unknown():
            endings.fail_nodes(step, {node.name: liveness.another_release("this node")})


def _tick(step: Step) -> None:
    state = step.state
    time_limit.ask_when_due(step)
    liveness.check_signals(step)
    if not state.shutdown.decided:
        liveness.check_silences(step)
    if state.shutdown.decided:
        return
    if state.starting:
        start_timeout.check(step)
    # While the cluster is being published, the stored record already says "running".
    if state.stage is not Stage.PUBLISHING and (progress := state.progress()) != state.stored_progress:
        state.stored_progress = progress
        step.do(Store(progress))
