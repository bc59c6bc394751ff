"""A job's time limit: warning ahead of it and of the idle time-out, and telling it from a cancellation."""

import math

from daskslurm import text
from daskslurm.errors import Status
from daskslurm.head import joined, verdict
from daskslurm.head.actions import AskSlurm, SetEnding, Step, Store, TellJob
from daskslurm.head.elastic.state import Job
from daskslurm.head.events import SlurmAnswered
from daskslurm.head.state import Allocation, Ending
from daskslurm.protocol.member import ClusterEnding
from daskslurm.rundir.records import Notice
from daskslurm.slurm.job import JobView

# A limit may be shortened at any time, and nothing tells a job of that.
_ASK_EVERY, _ASK_WHILE_WARNED = 45.0, 15.0
_ASK_EVERY_IF_JOINED = 120.0  # there may be hundreds of such jobs


def warning_time(allocation: Allocation | Job, grace: float) -> float:
    return math.inf if allocation.ends_at is None else allocation.ends_at - min(grace, allocation.length / 2)


def begin(step: Step) -> None:
    if step.state.request.launcher:  # it has just asked
        for allocation in step.state.allocations.values():
            _plan_next_question(step, allocation)


def _plan_next_question(step: Step, allocation: Allocation) -> None:
    """The last one comes just before the warning, since the limit may have been extended."""
    if allocation.warned:
        allocation.ask_at = step.now + _ASK_WHILE_WARNED
    else:
        every = _ASK_EVERY_IF_JOINED if step.state.request.joins else _ASK_EVERY
        allocation.ask_at = min(step.now + every, warning_time(allocation, step.state.settings.grace))


def ask_when_due(step: Step) -> None:
    for allocation in step.state.allocations.values():
        if allocation.ask_at is not None and step.now >= allocation.ask_at:
            allocation.ask_at = None
            step.do(AskSlurm(allocation.job))


def answered(step: Step, answer: SlurmAnswered) -> None:
    allocation, view = step.state.allocations[answer.job], answer.view
    if view:  # a busy controller leaves the last answer standing
        allocation.length = view.length
        allocation.ends_at = None if view.seconds_left is None else step.now + view.seconds_left
    if answer.about_sigterm:
        step.state.verdict.explaining = False
        _explain_sigterm(step, allocation, view)
        return
    if step.state.stopping:
        return
    is_near = step.now >= warning_time(allocation, step.state.settings.grace)
    if step.state.request.joins:  # the cluster sees to the rest
        allocation.warned = is_near
        joined.tell_clock(step)
    elif allocation.ends_at is not None and is_near:
        left = max(0, round(allocation.ends_at - step.now))
        _warn(step, allocation, f"the time limit is {text.duration(left)} away", Notice("reaches its time limit", left))
    elif allocation.warned and not allocation.warned_for_good:
        allocation.warned = False
        set_ending(step, False)
        step.state.limit_notice = None
        _store_notice(step)
        step.say("the time limit was extended; daskslurm.ending() is false again")
    _plan_next_question(step, allocation)


def _explain_sigterm(step: Step, allocation: Allocation, view: JobView | None) -> None:
    """Slurm sends the same signal for three reasons."""
    # Without a time limit, Slurm 22.05 shows no end until it has passed.
    time_is_left = allocation.ends_at is None or step.now < allocation.ends_at - 1
    if view and view.preempted and view.running and time_is_left:
        warn_for_good(step, allocation, "the job is being pre-empted")
    elif view and view.preempted:
        verdict.overrule(step, Ending(Status.CANCELLED, "pre-empted"))
    # Once a job is ending, Slurm gives that moment as its end, so only the state tells.
    elif view.timed_out if view else not time_is_left:
        verdict.overrule(step, Ending(Status.TIME_LIMIT, "the time limit was reached"))
    else:
        verdict.overrule(step, Ending(Status.CANCELLED, "cancelled"))


def warn_for_good(step: Step, allocation: Allocation, why: str) -> None:
    allocation.warned_for_good = True
    if step.state.request.joins:
        joined.tell_clock(step, why)
    else:
        _warn(step, allocation, why, Notice(f"is about to end: {why}"))


def _warn(step: Step, allocation: Allocation, why: str, notice: Notice) -> None:
    if not allocation.warned:
        allocation.warned = True
        step.state.limit_notice = notice
        _store_notice(step)
        set_ending(step, True)
        step.say(f"{why}; daskslurm.ending() is now true")


def idling(step: Step, seconds_left: float | None) -> None:
    """`daskslurm.ending()` stays false, or the very task that ends the idling would be told to stop."""
    notice = Notice("reaches its idle time-out", seconds_left, "any task keeps it")
    step.state.idle_notice = None if seconds_left is None else notice
    if not step.state.limit_notice:
        _store_notice(step)


def _store_notice(step: Step) -> None:
    step.do(Store(step.state.limit_notice or step.state.idle_notice or Notice()))


def set_ending(step: Step, value: bool) -> None:
    step.do(SetEnding(value, step.state.nodes[step.state.head].spill))
    step.actions += [TellJob(run, ClusterEnding(value)) for run in step.state.elastic.links]
