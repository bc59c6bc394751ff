"""The head's own time limit: warning ahead of it and of the idle time-out, and telling it from a cancellation."""

from daskslurm import text
from daskslurm.errors import Status
from daskslurm.head import endings, joined
from daskslurm.head.actions import AskSlurm, ClusterStep, JoinedStep, SetEnding, Step, Store, TellJob
from daskslurm.head.events import SlurmAnswered
from daskslurm.head.limit import TimeLimit
from daskslurm.head.state import Ending
from daskslurm.protocol.member import ClusterEnding
from daskslurm.rundir.records import Notice
from daskslurm.slurm.job import SlurmJob

# A limit may be shortened at any time, and nothing tells a job of that.
_ASK_EVERY, _ASK_EVERY_NEAR_END = 45.0, 15.0
_ASK_AFTER_RESUME = 5.0
_ASK_EVERY_IF_JOINED = 120.0  # There may be hundreds of such jobs.


def begin(step: Step) -> None:
    if step.state.limit and step.state.request.launcher:  # The launcher has just asked Slurm.
        _schedule_question(step, step.state.limit, near_end=False)


def _schedule_question(step: Step, limit: TimeLimit, near_end: bool) -> None:
    """Set when to ask Slurm next. One question comes just before the warning, in case the limit was extended."""
    if near_end:
        limit.ask_at = step.now + _ASK_EVERY_NEAR_END
    else:
        every = _ASK_EVERY_IF_JOINED if isinstance(step, JoinedStep) else _ASK_EVERY
        limit.ask_at = min(step.now + every, limit.warning_time(step.state.settings.grace))


def resumed(step: Step) -> None:
    """Have a job that has joined ask Slurm now, since the cluster goes by an end that the suspension has moved."""
    limit = step.state.limit
    if isinstance(step, JoinedStep) and limit and limit.ask_at is not None:
        limit.ask_at = min(limit.ask_at, step.now + _ASK_AFTER_RESUME)


def ask_when_due(step: Step) -> None:
    limit = step.state.limit
    if limit and limit.ask_at is not None and step.now >= limit.ask_at:
        limit.ask_at = None
        step.do(AskSlurm())


def answered(step: Step, answer: SlurmAnswered) -> None:
    state, limit = step.state, step.state.limit
    if limit and answer.job:  # A busy controller leaves the last answer standing.
        limit.update(answer.job.length, answer.job.seconds_left, step.now)
    if answer.about_sigterm:
        state.shutdown.asking_slurm = False
        _explain_sigterm(step, answer.job)
    elif limit and not state.stopping:
        near_end = step.now >= limit.warning_time(state.settings.grace)
        if isinstance(step, ClusterStep):
            _update_warning(step, near_end)
            near_end = bool(step.state.ending_notice)
        elif isinstance(step, JoinedStep):
            joined.send_time_left(step)
        _schedule_question(step, limit, near_end)


def _update_warning(step: ClusterStep, near_end: bool) -> None:
    state = step.state
    if near_end:
        left = max(0, round(state.ends_at - step.now))
        _warn(step, f"the time limit is {text.duration(left)} away", Notice("reaches its time limit", left))
    elif state.ending_notice and not state.ending_is_certain:
        state.ending_notice = None
        set_ending(step, False)
        _store_notice(step)
        step.say("the time limit was extended; daskslurm.ending() is false again")


def _explain_sigterm(step: Step, job: SlurmJob | None) -> None:
    """Slurm sends the same signal for a pre-emption, a time limit and a cancellation."""
    # Without a time limit, Slurm 22.05 shows no end until it has passed.
    time_is_left = step.now < step.state.ends_at - 1
    # Once a job is ending, Slurm gives that moment as its end, so only the state tells a time limit.
    timed_out = job.timed_out if job else not time_is_left
    if job and job.preempted and job.state == "RUNNING" and time_is_left:
        announce_end(step, "the job is being pre-empted")
    elif job and job.preempted:
        endings.overrule(step, Ending(Status.CANCELLED, "pre-empted", preempted=True))
    elif timed_out:
        endings.overrule(step, Ending(Status.TIME_LIMIT, "the time limit was reached"))
    else:
        endings.overrule(step, Ending(Status.CANCELLED, "cancelled"))


def announce_end(step: Step, why: str) -> None:
    """Say that the job is about to end, whatever its time limit is."""
    if isinstance(step, ClusterStep):
        step.state.ending_is_certain = True
        _warn(step, why, Notice(f"is about to end: {why}"))
    elif isinstance(step, JoinedStep):
        joined.send_time_left(step, why)


def _warn(step: ClusterStep, why: str, notice: Notice) -> None:
    if not step.state.ending_notice:
        step.state.ending_notice = notice
        _store_notice(step)
        set_ending(step, True)
        step.say(f"{why}; daskslurm.ending() is now true")


def idling(step: ClusterStep, seconds_left: float | None) -> None:
    """Tell notebooks of the idle time-out. `ending()` stays false, or the task that ends the idling would stop."""
    notice = Notice("reaches its idle time-out", seconds_left, "any task keeps it")
    step.state.idle_notice = None if seconds_left is None else notice
    if not step.state.ending_notice:
        _store_notice(step)


def _store_notice(step: ClusterStep) -> None:
    step.do(Store(step.state.ending_notice or step.state.idle_notice or Notice()))


def set_ending(step: ClusterStep, value: bool) -> None:
    step.do(SetEnding(value, step.state.nodes[step.state.head].spill))
    step.actions += [TellJob(run, ClusterEnding(value)) for run in step.state.autoscale.links]
