"""The head's one decision: from an event to a changed state and some actions. It reads no clock, file or socket."""

from daskslurm.errors import DaskSlurmError, Status
from daskslurm.head import events, joined, lateness, liveness, running, shutdown, startup, time_limit, verdict
from daskslurm.head.actions import Action, CallCluster, Prepare, Step, Store, TellCluster
from daskslurm.head.elastic import admission, leaving, queueing, rows, steering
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
            if state.request.joins:
                step.do(CallCluster())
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
        case events.JobLinked(hello):
            admission.linked(step, hello)
        case events.JobSaid(run, message) if job := state.elastic.links.get(run):
            admission.hear(step, job, message, lambda death: running.worker_restarted(step, "", death))
        case events.JobHungUp(run) if job := state.elastic.links.get(run):
            admission.unlink(step, job, "it was killed, or its first node died")
        case events.SubmitterSaid(message):
            queueing.hear(step, message)
        case events.ClusterSaid(message):
            joined.hear(step, message)
        case events.ClusterLost(how):
            joined.lost(step, how)
        case events.Visited(visitor, hello):
            running.visited(step, visitor, hello)
        case events.Prepared(script, scheduler_file):
            state.script, state.scheduler_file = script, scheduler_file
            state.arrived(Stage.PREPARING, state.head)
        case events.LogsListed(names):
            state.logs_seen, state.logs_listed_at = names, step.now
        case events.UnmanagedFound(names):
            startup.claim_gpus(step, names)
            state.arrived(Stage.CHECKING, state.head)
        case events.Published():
            state.arrived(Stage.PUBLISHING, state.head)
        case events.SlurmAnswered():
            time_limit.answered(step, event)
        case events.CommandMeasured(memory):
            state.command_memory = max(state.command_memory, memory)
        case events.CommandEnded():
            running.command_ended(step, event)
        case events.CommandStopped(ignored_sigterm):
            shutdown.command_stopped(step, ignored_sigterm)


def _hear_agent(step: Step, node: Node, message: Message) -> None:
    state = step.state
    match message:
        case agent.Facts(facts, import_seals):
            node.facts = facts
            state.import_seals |= import_seals
            state.arrived(Stage.GATHERING, node.name)
        case agent.NetworkTried(problem):
            node.network_problem, node.pulse_at = problem, None if problem else step.now
            state.arrived(Stage.PROBING, node.name)
        case roles.Listening():
            state.listening = message
            state.arrived(Stage.STARTING_SCHEDULER, node.name)
        case roles.WorkersStarted(spill):
            node.spill = spill
            state.arrived(Stage.STARTING_WORKERS, node.name)
        case roles.Verified(job=job) if job:
            admission.verified(step, message)
        case roles.Verified(findings):
            state.findings = findings
            state.arrived(Stage.PROVING, node.name)
        case agent.Disowned():
            state.arrived(Stage.DISOWNING, node.name)
        case roles.Measured(links):
            state.measured = links
            state.arrived(Stage.MEASURING, node.name)
        case agent.NodeFailed(cause, fix, status, terminated, tail):
            # Some sites signal every process of a job, and a child may die before the head has its own SIGTERM.
            verdict.blame(step, {node.name: DaskSlurmError(cause, fix, status)}, consequence=terminated, tail=tail)
        case agent.AgentSignalled(number):
            liveness.agent_signalled(step, node, number)
        case agent.Stopped():
            shutdown.node_stopped(step, node, message)
        case roles.WorkerRestarted():
            running.worker_restarted(step, node.name, message)
        case roles.Demand():
            state.elastic.demand = message
        case roles.Drained():
            leaving.drained(step, message)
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
                if state.request.joins:
                    step.do(TellCluster(message))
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
    if state.request.joins:
        joined.tick(step)
    if state.starting:
        lateness.check(step)
    elif not state.request.joins:
        running.check_starvation(step)
    if state.elastic.groups and state.stage is Stage.RUNNING:
        admission.check_silences(step)
        steering.steer(step)
        queueing.look_when_due(step)
        rows.store(step)
    # While it is being published, the record already says "running".
    if state.stage is not Stage.PUBLISHING and (progress := state.progress()) != state.stored_progress:
        state.stored_progress = progress
        step.do(Store(progress))
