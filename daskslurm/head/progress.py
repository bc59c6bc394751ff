"""The job log's lines about the work: how far it is, which tasks fail, and a command that does not use the cluster."""

import math
from collections.abc import Mapping

from daskslurm import text
from daskslurm.head.actions import ClusterStep
from daskslurm.report.findings import USE_THE_CLUSTER
from daskslurm.rundir.journal import OTHER, Interval, TaskTotals

_FIRST_AFTER, _FIRST_GAP, _GAP_GROWTH = 30.0, 45.0, 1.1  # A day then has 56 lines.
_MOST_ERROR_LINES = 10
_NO_CLIENT_AFTER = 60.0
_ENOUGH_FOR_A_RATE = 20  # tasks
_OVERHEAD = 0.001  # of a task, in seconds
_MARGIN = 1.1


def on_sample(step: ClusterStep, sample: Interval) -> None:
    lines = step.state.progress_lines
    for kind, error in sample.errors.items():
        if kind not in lines.errors and kind != OTHER and len(lines.errors) < _MOST_ERROR_LINES:
            lines.errors.add(kind)
            more = "; `daskslurm report` has any further failures" if len(lines.errors) == _MOST_ERROR_LINES else ""
            step.say(f"task {error.key} failed on {error.node}: {error.exception}{more}")
    if step.state.shutdown.decided:
        return
    _check_for_client(step)
    if sample.left or sample.tasks:
        lines.worked += sample.served
        lines.due_at = lines.due_at or step.now + _FIRST_AFTER
    if sample.left and lines.due_at and step.now >= lines.due_at:
        lines.due_at = step.now + _FIRST_GAP * _GAP_GROWTH**lines.count
        lines.count += 1
        _say_progress(step)


def _check_for_client(step: ClusterStep) -> None:
    state, lines = step.state, step.state.progress_lines
    if not state.request.command or lines.warned_of_no_client or state.ready_at is None:
        return
    if step.now >= state.ready_at + _NO_CLIENT_AFTER and not state.journal.total.clients and state.settings.has_workers:
        lines.warned_of_no_client = True
        cause = f"the command has not connected to the cluster in {text.duration(_NO_CLIENT_AFTER)}"
        step.warn(f"{cause}, so the workers are idle; {USE_THE_CLUSTER}")


def _say_progress(step: ClusterStep) -> None:
    state, lines = step.state, step.state.progress_lines
    total = state.journal.so_far()
    done, failed = int(total.of_tasks("done")), int(total.of_tasks("failed"))
    recent = done + failed - sum(one.done + one.failed for one in lines.earlier.values())
    parts = [f"{done:,} tasks done, {failed:,} failed, {sum(total.left.values()):,} left"]
    seconds = _seconds_to_go(total, lines.earlier, lines.worked)
    if 1 <= seconds < math.inf:  # Nothing is known of tasks that have outlasted the mean.
        parts.append(f"{_rate(recent / lines.worked)}, about {text.duration(round(seconds))} to go")
    until_limit = state.ends_at - step.now
    if until_limit < math.inf:
        parts.append(f"the time limit is in {text.duration(max(0, round(until_limit)))}")
    step.say(f"progress: {'; '.join(parts)}")
    if recent >= _ENOUGH_FOR_A_RATE:
        lines.earlier, lines.worked = total.tasks, 0
    # The first tasks to finish are the shortest, and a growing cluster will get faster.
    is_growing = any(not job.capacity for job in state.autoscale.live)
    if done >= _ENOUGH_FOR_A_RATE and _MARGIN * until_limit < seconds < math.inf and not is_growing:
        if not lines.warned_of_limit:
            step.warn("at this rate the work will not fit in the time limit; ask for more nodes or a longer --time")
        lines.warned_of_limit = True


def _seconds_to_go(total: Interval, earlier: Mapping[str, TaskTotals], worked: float) -> float:
    """Estimate the time for the tasks that are left, weighing each by the mean time for its name."""
    counts = {name: one.done + one.failed for name, one in total.tasks.items() if one.done + one.failed > 0}
    # Running tasks count as work, since tasks of one length finish in waves.
    work = _work_in(total.tasks) - _work_in(earlier)
    if not counts or work <= 0 or not worked:
        return math.inf
    means = {name: total.tasks[name].finished / count + _OVERHEAD for name, count in counts.items()}
    usual = sum(counts[name] * mean for name, mean in means.items()) / sum(counts.values())
    begun = {name: one.seconds - one.finished for name, one in total.tasks.items()}
    left = sum(max(0, count * means.get(name, usual) - begun.get(name, 0)) for name, count in total.left.items())
    return left * worked / work


def _work_in(tasks: Mapping[str, TaskTotals]) -> float:
    return sum(one.seconds + _OVERHEAD * (one.done + one.failed) for one in tasks.values())


def _rate(tasks_a_second: float) -> str:
    for unit, seconds in (("second", 1), ("minute", 60)):
        if (rate := tasks_a_second * seconds) >= 1:
            return f"{rate:,.{rate < 10:d}f} tasks a {unit}"
    return f"{tasks_a_second * 3600:.1f} tasks an hour"
