"""What only a cluster's head does: it deals with the scheduler, the command, requests and further jobs."""

from daskslurm import text
from daskslurm.errors import DaskSlurmError, Status
from daskslurm.head import endings, events, journal, progress, requests, time_limit
from daskslurm.head.actions import ClusterStep, RunCommand, StartCommandEarly
from daskslurm.head.autoscale import admission, groups, leaving, queueing, resizing, status
from daskslurm.head.state import Stage
from daskslurm.process.optional import optional
from daskslurm.protocol import roles
from daskslurm.protocol.message import Message
from daskslurm.report import deaths
from daskslurm.report.ready import ready_lines
from daskslurm.rundir.records import Ready


def on_event(step: ClusterStep, event: events.Event) -> None:
    state = step.state
    match event:
        case events.Tick():
            _tick(step)
        case events.AgentMessage(name, message) if name == state.head:
            _on_scheduler_message(step, message)
        case events.JobLinked(hello):
            admission.linked(step, hello)
        case events.JobMessage(run, message) if job := state.autoscale.links.get(run):
            admission.on_message(step, job, message)
        case events.JobDisconnected(run) if job := state.autoscale.links.get(run):
            admission.unlink(step, job, "it was killed, or its first node died")
        case events.SubmitterMessage(message):
            queueing.on_message(step, message)
        case events.Requested(connection, hello):
            requests.on_request(step, connection, hello)
        case events.HoldEnded(connection):
            requests.hold_ended(step, connection)
        case events.Published():
            state.arrived(Stage.PUBLISHING, state.head)
        case events.CommandMeasured(memory):
            state.command.peak_memory = max(state.command.peak_memory, memory)
        case events.CommandEnded() if not state.stopping:
            _command_ended(step, event)


def _on_scheduler_message(step: ClusterStep, message: Message) -> None:
    state = step.state
    match message:
        case roles.Listening():
            state.listening = message
            state.arrived(Stage.STARTING_SCHEDULER, state.head)
        case roles.Verified(job=job) if job:
            admission.verified(step, message)
        case roles.Verified(findings):
            state.startup.findings = findings
            state.arrived(Stage.PROVING, state.head)
        case roles.Measured(links):
            state.startup.measured = links
            state.arrived(Stage.MEASURING, state.head)
        case roles.Demand():
            groups.set_demand(state, message)
        case roles.Drained():
            leaving.drained(step, message)
        case roles.NoWorkers(starving):
            state.no_workers_since = step.now if starving else None
        case roles.Sampled(totals):
            with optional("keeping the journal", step.warn):
                journal.add(step, totals)
                progress.on_sample(step, totals)
        case roles.Idling(seconds_left):
            time_limit.idling(step, seconds_left)
        case roles.LoadReported(question, load):
            journal.store(step)  # `top` and `report` ask for the status, and then read the file.
            requests.load_reported(step, question, load)
        case roles.SchedulerClosed(idle_for):
            _scheduler_closed(step, idle_for)


def _tick(step: ClusterStep) -> None:
    state = step.state
    requests.expire_load_queries(step)
    if state.stage is not Stage.RUNNING or state.shutdown.decided:
        return
    _check_for_workers(step)
    if state.autoscale.groups:
        admission.check_silences(step)
        resizing.resize_all(step)
        queueing.poll_when_due(step)
        status.store(step)


def ready_record(step: ClusterStep) -> Ready:
    state, listening = step.state, step.state.listening
    assert listening
    return Ready(
        address=listening.address,
        scheduler_id=listening.id,
        scheduler_file=state.startup.scheduler_file,
        head=state.head,
        dashboard_port=listening.dashboard_port,
        dashboard_path=listening.dashboard_path,
        dashboard_tls=listening.dashboard_tls,
        token=state.token,
        login=state.request.login,
        link_template=state.request.link_template,
        transport=state.startup.proof.transport,
        seconds=round(state.age + step.now, 2),
    )


def start_command_early(step: ClusterStep) -> None:
    state = step.state
    assert state.plan and state.listening
    if statements := state.startup.script.first_imports:
        command = RunCommand(state.plan.command_role, state.listening.fast_address, ready_record(step), spill="")
        step.do(StartCommandEarly(command, statements))


def begin_serving(step: ClusterStep) -> None:
    state, request = step.state, step.state.request
    assert state.ready and state.plan and state.listening
    step.enter(Stage.RUNNING, set())
    state.ready_at = step.now
    # A cluster with a command never times out as idle, since the command may be busy with work of its own.
    step.tell_scheduler(roles.Serve(not request.command, state.settings.idle_timeout, state.settings.grace))
    step.say(*(f"WARNING: {warning}" for warning in text.few(state.startup.proof.warnings, 3)))
    step.say(*ready_lines(state.ready, state.progress(), request.job, serving=not request.command))
    if not state.settings.has_workers:
        groups.enable_scaling(step)
    for scale_request in request.scaling:
        groups.set_target(step, scale_request)
    if not request.command:
        return
    if state.ending_notice:  # The command's own flag is in the spill directory, which did not exist until now.
        time_limit.set_ending(step, True)
    spill = state.nodes[state.head].spill
    step.do(RunCommand(state.plan.command_role, state.listening.fast_address, state.ready, spill))


def _command_ended(step: ClusterStep, event: events.CommandEnded) -> None:
    state = step.state
    code = state.command.status = event.code if event.code >= 0 else 128 - event.code
    state.command.out_of_memory = event.out_of_memory
    if event.out_of_memory:
        how = deaths.describe(roles.Death(roles.DeathCause.OUT_OF_MEMORY, limit=state.facts()[0].memory))
        endings.fail_head(step, DaskSlurmError(f"the command {how}", deaths.MORE_MEMORY, code))
    elif code == Status.OK:  # A script may end quietly as its scheduler dies, so check that the scheduler lives.
        requests.query_load(step, None)
    else:  # The command may only have been the first to notice that the cluster broke.
        error = DaskSlurmError(f"the command {text.ending(event.code)}", "see its output above", code)
        endings.fail_head(step, error, consequence=True)


def _check_for_workers(step: ClusterStep) -> None:
    """Fail if tasks wait for too long with no worker. A restart may take as long as a start."""
    state, settings = step.state, step.state.settings
    if state.no_workers_since is None or state.command.status is not None:
        return
    if not settings.has_workers or any(resizing.may_have_jobs(state, one) for one in state.autoscale.groups.values()):
        state.no_workers_since = step.now  # Further jobs will bring the workers.
        return
    waited = step.now - state.no_workers_since
    if not state.open_workers() and waited > settings.node_timeout:
        cause, fix = "tasks are waiting, and no worker is left", "see the logs for why they closed"
    elif waited > max(settings.start_timeout, settings.node_timeout):
        cause = f"tasks are waiting, and no worker has come back within {text.duration(settings.start_timeout)}"
        fix = "see the logs; if workers only start slowly, raise --start-timeout"
    else:
        return
    endings.fail_head(step, DaskSlurmError(cause, fix, Status.DIED))


def _scheduler_closed(step: ClusterStep, idle_for: float | None) -> None:
    state = step.state
    if state.ready is None:
        endings.fail_head(step, DaskSlurmError("the scheduler closed before it was ready", "see the log", Status.DIED))
    elif idle_for:
        endings.end(step, Status.OK, f"idle for {text.duration(idle_for)}")
    elif not state.request.command:
        endings.end(step, Status.OK, "a client shut the cluster down")
    else:  # A command may shut its cluster down, and go on.
        state.autoscale.closed = True
        for group in state.autoscale.groups.values():
            group.missing = 0
        leaving.dismiss_all(step, "the command shut the cluster down")
