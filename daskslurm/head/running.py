"""A cluster that is ready: its command, its workers' restarts, and questions from outside."""

import signal

from daskslurm import text
from daskslurm.errors import DaskSlurmError, Status
from daskslurm.head import time_limit, usage, verdict
from daskslurm.head.actions import AnswerVisitor, RunCommand, Step, TellCluster
from daskslurm.head.elastic import groups, leaving, rows, steering
from daskslurm.head.events import CommandEnded
from daskslurm.head.state import Question, Stage
from daskslurm.protocol import hellos
from daskslurm.protocol.hellos import Answer, Hello, Load
from daskslurm.protocol.member import Leave
from daskslurm.protocol.roles import Death, Fate, ReportLoad, SchedulerClosed, Serve, WorkerRestarted
from daskslurm.report import deaths
from daskslurm.report.ready import ready_lines

_MOST_RESTART_LINES = 10
_LOAD_DEADLINE = 2.0
_THREADS_HINT = "a library may not be safe in several threads: NetCDF and HDF5 need --threads-per-worker 1"


def begin(step: Step) -> None:
    state, request = step.state, step.state.request
    assert state.ready and state.plan and state.listening
    step.enter(Stage.RUNNING, set())
    state.ready_at = step.now
    # A command may be busy with work of its own.
    step.tell_scheduler(Serve(not request.command, state.settings.idle_timeout, state.settings.grace))
    step.say(*(f"WARNING: {warning}" for warning in text.few(state.proof.warnings, 3)))
    step.say(*ready_lines(state.ready, state.progress(), request.job, serving=not request.command))
    if not state.settings.has_workers:
        groups.open_up(step)
    for wish in request.scaling:
        groups.ask_for(step, wish)
    if not request.command:
        return
    if state.allocations[request.job].warned:  # the command's own flag had no place until now
        time_limit.set_ending(step, True)
    spill = state.nodes[state.head].spill
    step.do(RunCommand(state.plan.command_role, state.listening.fast_address, state.ready, spill))


def command_ended(step: Step, event: CommandEnded) -> None:
    state = step.state
    if state.stopping:
        return
    status = state.command_status = event.code if event.code >= 0 else 128 - event.code
    if event.out_of_memory:
        state.short_of_memory = True
        how = deaths.describe(Death(Fate.OUT_OF_MEMORY, limit=state.facts()[0].memory))
        verdict.blame_head(step, DaskSlurmError(f"the command {how}", deaths.MORE_MEMORY, status))
    elif status == Status.OK:
        _ask_scheduler(step, None)  # a script may end quietly as its scheduler dies, and be heard of first
    else:  # it may only have been the first to notice that the cluster broke
        error = DaskSlurmError(f"the command {text.ending(event.code)}", "see its output above", status)
        verdict.fail(step, state.head, error, consequence=True)


def visited(step: Step, visitor: int, hello: Hello) -> None:
    state = step.state
    if isinstance(hello, hellos.Down) and state.request.joins and state.stage is Stage.RUNNING:
        step.do(TellCluster(Leave()))
    elif isinstance(hello, hellos.Down):
        verdict.end(step, Status.OK, "stopped by `daskslurm down`")
    serves = state.ready and not (state.verdict.reached or state.elastic.closed)
    if isinstance(hello, hellos.Scale) and serves:
        groups.ask_for(step, hello.scaling)
        steering.steer(step)
    if isinstance(hello, hellos.Status) and state.stage is Stage.RUNNING and not state.request.joins:
        _ask_scheduler(step, visitor)
    else:
        _answer(step, visitor, Load())


def _ask_scheduler(step: Step, visitor: int | None) -> None:
    state = step.state
    state.questions_asked += 1
    state.questions[state.questions_asked] = Question(step.now + _LOAD_DEADLINE, visitor)
    step.tell_scheduler(ReportLoad(state.questions_asked))


def load_reported(step: Step, number: int, load: Load) -> None:
    if not (question := step.state.questions.pop(number, None)):
        return
    if question.visitor is None:
        verdict.end(step, Status.OK, "the command succeeded")
    else:
        _answer(step, question.visitor, load)


def _answer(step: Step, visitor: int, load: Load) -> None:
    state = step.state
    figures = usage.figures(state, step.now) if load.workers is not None else None
    ending = state.verdict.reached
    elastic = rows.live_jobs(state, step.now), rows.group_rows(state), tuple(state.elastic.warnings)
    answer = Answer(load, state.restarts.total(), dict(state.left_out), figures, ending, *elastic)
    step.do(AnswerVisitor(visitor, answer))


def check_questions(step: Step) -> None:
    """The scheduler may be busy. If it had died, its agent would have said so by now."""
    for number, question in list(step.state.questions.items()):
        if step.now >= question.deadline:
            load_reported(step, number, Load())


def check_starvation(step: Step) -> None:
    """A restart may take as long as a start, with a slow preload or file system."""
    state, settings = step.state, step.state.settings
    if state.starving_since is None or state.command_status is not None:
        return
    if not settings.has_workers or any(steering.has_prospects(state, one) for one in state.elastic.groups.values()):
        state.starving_since = step.now  # other jobs bring the workers
        return
    waited = step.now - state.starving_since
    if not any(node.has_nannies for node in state.members()) and waited > settings.node_timeout:
        cause, fix = "tasks are waiting, and no worker is left", "see the logs for why they closed"
    elif waited > max(settings.start_timeout, settings.node_timeout):
        cause = f"tasks are waiting, and no worker has come back within {text.duration(settings.start_timeout)}"
        fix = "see the logs; if workers only start slowly, raise --start-timeout"
    else:
        return
    verdict.blame_head(step, DaskSlurmError(cause, fix, Status.DIED))


def scheduler_closed(step: Step, message: SchedulerClosed) -> None:
    state = step.state
    if state.ready is None:
        verdict.blame_head(step, DaskSlurmError("the scheduler closed before it was ready", "see the log", Status.DIED))
    elif message.idle_for:
        verdict.end(step, Status.OK, f"idle for {text.duration(message.idle_for)}")
    elif not state.request.command:  # a command may shut its cluster down, and go on
        verdict.end(step, Status.OK, "a client shut the cluster down")
    else:
        state.elastic.closed = True
        for group in state.elastic.groups.values():
            group.missing = 0
        leaving.dismiss_all(step, "the command shut the cluster down")


def worker_restarted(step: Step, node: str, message: WorkerRestarted) -> None:
    """With no `node` if the worker is another job's."""
    state, how = step.state, deaths.describe(message.death)
    if deaths.for_want_of_memory(message.death):
        state.short_of_memory = True
        state.explanations[f"{node or message.worker}: a worker {how}; {deaths.MORE_MEMORY}"] = None
    if state.verdict.reached:
        return
    state.restarts[how] += 1
    if state.request.joins:
        step.do(TellCluster(message))
    line = f"worker {message.worker} {how}; restarting it"
    if message.tasks:
        line += f"; it had {', '.join(text.few(list(message.tasks), 3))}"
    if state.restarts.total() == _MOST_RESTART_LINES:
        line += "; further restarts go to the node logs"
    if state.restarts.total() <= _MOST_RESTART_LINES:
        step.say(line)
    _hint_at_threads(step, node, message.death)


def _hint_at_threads(step: Step, node: str, death: Death) -> None:
    state = step.state
    if death.exit_code not in (-signal.SIGSEGV, -signal.SIGBUS) or _THREADS_HINT in state.warnings:
        return
    planned = state.plan.nodes.get(node) if state.plan else None
    if planned and any(worker.threads > 1 for worker in planned.workers):
        state.warnings.append(_THREADS_HINT)
        step.say(_THREADS_HINT)
