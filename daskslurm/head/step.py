"""The head's one decision: from an event to a changed state and some actions. It reads no clock, file or socket."""

from daskslurm.errors import DaskSlurmError, Status
from daskslurm.head import events, lateness, liveness, running, shutdown, startup, time_limit, verdict
from daskslurm.head.actions import Action, Prepare, Step, Store
from daskslurm.head.events import Event
from daskslurm.head.state import ClusterState, Node, Stage
from daskslurm.protocol import agent, launcher, roles
from daskslurm.protocol.message import VERSION, Message, Unknown
from daskslurm.rundir.records import Purpose


def on_event(state: ClusterState, event: Event, now: float) -> list[Action]:
    step = Step(state, now)
    if state.stage is Stage.DONE:
        return []
    _handle(step, event)
    startup.advance(step)
    if not state.stopping and verdict.is_final(step):
        if state.request.purpose is Purpose.BANDWIDTH and state.plan:  # a bug report needs a failed proof most
            startup.store_survey(step)
        shutdown.begin(step)
    shutdown.advance(step)
    return step.actions


def next_tick(state: ClusterState) -> float:
    """Seconds until a `Tick` is due."""
    return 0.05 if state.verdict.reached and not state.stopping else 0.25


def _handle(step: Step, event: Event) -> None:
    state = step.state
    match event:
        case events.AgentBeat(name, on_workers_network) if state.is_member(name):
            liveness.beat(step, state.nodes[name], on_workers_network)
        case events.AgentSaid(name, message) if state.is_member(name):
            state.nodes[name].heard_at = step.now
            _hear_agent(step, state.nodes[name], message)
        case events.Tick():
            _tick(step)
        case events.Began():
            step.do(Prepare())
            time_limit.begin(step)
        case events.Resumed():
            state.proving = ()
        case events.Signalled(number) | events.LauncherSaid(launcher.LauncherSignalled(number)):
            liveness.job_signalled(step, number)
        case events.HeadFailed(error):
            verdict.blame_head(step, error)
        case events.AgentLinked(name, protocol):
            liveness.agent_linked(step, name, protocol)
        case events.AgentHungUp(name) if state.is_member(name):
            liveness.hung_up(step, state.nodes[name])
        case events.LauncherLinked(protocol) if protocol != VERSION:
            verdict.blame_head(step, liveness.another_release("the launcher"))
        case events.LauncherSaid(launcher.TasksEnded() as report):
            liveness.tasks_ended(step, report)
        case events.LauncherDied():
            fix = "keep `daskslurm up` running, and start it with `exec` in a batch script"
            verdict.blame_head(step, DaskSlurmError("the launcher died", fix, Status.DIED))
        case events.Visited(visitor, hello):
            running.visited(step, visitor, hello)
        case events.Prepared(script, scheduler_file):
            state.script, state.scheduler_file = script, scheduler_file
            _arrived(state, Stage.PREPARING, state.head)
        case events.LogsListed(names):
            state.logs_seen, state.logs_listed_at = names, step.now
        case events.UnmanagedFound(names):
            startup.claim_gpus(step, names)
            _arrived(state, Stage.CHECKING, state.head)
        case events.Published():
            _arrived(state, Stage.PUBLISHING, state.head)
        case events.SlurmAnswered():
            time_limit.answered(step, event)
        case events.CommandMeasured(memory):
            state.command_memory = max(state.command_memory, memory)
        case events.CommandEnded():
            running.command_ended(step, event)
        case events.CommandStopped(ignored_sigterm):
            shutdown.command_stopped(step, ignored_sigterm)


def _arrived(state: ClusterState, stage: Stage, node: str) -> None:
    if state.stage is stage:
        state.awaited.discard(node)


def _hear_agent(step: Step, node: Node, message: Message) -> None:
    state = step.state
    match message:
        case agent.Facts(facts):
            node.facts = facts
            _arrived(state, Stage.GATHERING, node.name)
        case agent.NetworkTried(problem):
            node.network_problem, node.pulse_at = problem, None if problem else step.now
            _arrived(state, Stage.PROBING, node.name)
        case roles.Listening():
            state.listening = message
            _arrived(state, Stage.STARTING_SCHEDULER, node.name)
        case roles.WorkersStarted(spill):
            node.spill = spill
            _arrived(state, Stage.STARTING_WORKERS, node.name)
        case roles.Verified(findings):
            state.findings = findings
            _arrived(state, Stage.PROVING, node.name)
        case agent.Disowned():
            _arrived(state, Stage.DISOWNING, node.name)
        case roles.Measured(links):
            state.measured = links
            _arrived(state, Stage.MEASURING, node.name)
        case agent.NodeFailed(cause, fix, status, terminated, tail):
            # Some sites signal every process of a job, and a child may die before the head has its own SIGTERM.
            verdict.blame(step, {node.name: DaskSlurmError(cause, fix, status)}, consequence=terminated, tail=tail)
        case agent.AgentSignalled(number):
            liveness.agent_signalled(step, node, number)
        case agent.Stopped():
            shutdown.node_stopped(step, node, message)
        case roles.WorkerRestarted():
            running.worker_restarted(step, node.name, message)
        case roles.NanniesClosed():
            node.has_nannies = False
        case roles.Starving(starving):
            state.starving_since = step.now if starving else None
        case roles.WorkerUsage():
            node.usage = message
        case roles.SchedulerUsage():
            state.scheduler_usage = message
        case roles.Idling(seconds_left):
            time_limit.idling(step, seconds_left)
        case roles.LoadReported(question, load):
            running.load_reported(step, question, load)
        case roles.SchedulerClosed():
            running.scheduler_closed(step, message)
        case roles.Warn(line):
            if line not in state.warnings:  # every node may have the same
                state.warnings.append(line)
                step.say(f"warning: {line}")
        case Unknown():
            verdict.blame(step, {node.name: liveness.another_release("this node")})


def _tick(step: Step) -> None:
    state = step.state
    running.check_questions(step)
    if state.stopping:
        return
    time_limit.ask_when_due(step)
    liveness.check_signals(step)
    if not state.verdict.reached:
        liveness.check_silences(step)
    if state.verdict.reached:
        return
    if state.starting:
        lateness.check(step)
    else:
        running.check_starvation(step)
    # While it is being published, the record already says "running".
    if state.stage is not Stage.PUBLISHING and (progress := state.progress()) != state.stored_progress:
        state.stored_progress = progress
        step.do(Store(progress))
