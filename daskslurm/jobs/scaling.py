"""Asking a cluster for a size, from its options or while it runs."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

from daskslurm import codec, text
from daskslurm.batch import script
from daskslurm.errors import DaskSlurmError, Status, UsageError
from daskslurm.jobs import control
from daskslurm.protocol import hellos
from daskslurm.protocol.hellos import Answer, GroupRow
from daskslurm.rundir import store
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import JobState, Outcome, Progress, Request, Scaling, Size
from daskslurm.settings import groups, kinds
from daskslurm.settings.options import Settings


def wish(size: Size, group: str | None, cluster: Settings) -> Scaling:
    """Whatever can be known to be wrong is refused here, and not by a job."""
    label, settings = groups.settings_of(group, cluster)
    groups.nodes_in_a_job(settings)
    groups.own_resources(settings.worker_option)
    script.directives(settings)
    return Scaling(size, label, codec.plain(settings))


def from_the_start(settings: Settings) -> tuple[Scaling, ...]:
    sizes: dict[str, Size] = {}
    if settings.scheduler == "here" and settings.nodes:
        nodes = kinds.parse(kinds.whole(0), settings.nodes, "nodes")
        sizes[""] = Size(nodes, nodes)
    for group, least, most in map(kinds.node_range, settings.adapt):  # the last is from the strongest source
        sizes[group] = Size(least, most, idle_after=settings.idle_after)
    return tuple(wish(size, group or None, settings) for group, size in sizes.items())


def cluster_settings(run: RunDirectory) -> Settings:
    """With the mode that it has chosen. Raises if it cannot have further jobs."""
    request, progress = run.read(Request), run.read(Progress)
    if not (request and request.group):
        cause = f"the cluster of job {run.job.id} runs an earlier release, and keeps the size of its job"
        raise UsageError(cause, "start a new one")
    if request.joins:
        raise UsageError(f"job {run.job.id} is only a part of a cluster", f"name job {request.joins.job}")
    settings = codec.load(Settings, request.settings)
    if settings.local:
        raise UsageError(
            "a local cluster keeps the size that it started with", 'for workers in Slurm jobs, use scheduler "here"'
        )
    return replace(settings, mode=progress.mode if progress and progress.mode else settings.mode)


def ask_for(run: RunDirectory, size: Size, group: str | None) -> tuple[GroupRow, str]:
    """Returns the group as it stands, and a note if it cannot have that size."""
    wanted = wish(size, group, settings := cluster_settings(run))
    answer = _answered(run, control.ask(run, hellos.Scale, scaling=wanted))
    row = next((one for one in answer.groups if one.name == wanted.group), answer.groups[0])
    note = row.note
    if settings.has_workers and row is answer.groups[0] and size.maximum is not None:
        first = answer.jobs[0]
        if (count := first.workers if size.in_workers else first.nodes) > size.maximum:
            kept = text.count(count, "worker" if size.in_workers else "node")
            note = f"the first job, {first.job}, is never scaled away, so {kept} will stay"
    return row, note


class Adaptive:
    """What Dask's widget and its users expect of `adapt`. The adapting itself is done by the cluster's head."""

    def __init__(self, run: RunDirectory, size: Size, group: str | None, name: str) -> None:
        self.minimum, self.maximum = size.minimum, math.inf if size.maximum is None else size.maximum
        self.periodic_callback = True  # the widget takes it to mean that the cluster adapts
        self._run, self._group, self._name = run, group, name

    def stop(self) -> None:
        """Keep the size that the group has now."""
        if self.periodic_callback and not self._run.read(Outcome):
            answer = _answered(self._run, control.ask(self._run, hellos.ListJobs))
            nodes = next(one.wanted_nodes for one in answer.groups if one.name == self._name)
            ask_for(self._run, Size(nodes, nodes), self._group)
        self.periodic_callback = False

    def _ipython_display_(self) -> None:
        """A cell that ends in `adapt()` shows nothing."""


def _answered(run: RunDirectory, answer: Answer | None) -> Answer:
    if not answer or answer.stopping or not answer.groups:
        how = "has stopped" if answer or run.read(Outcome) else "does not answer from this host"
        raise DaskSlurmError(f"the cluster of job {run.job.id} {how}", f"see `daskslurm status {run.job.id}`")
    return answer


def check_prospects(answer: Answer) -> None:
    """For one who waits for more workers. Raises the root cause if none will come."""
    coming = any(group.wanted_nodes > group.nodes or group.held for group in answer.groups if not group.paused)
    joining = any(job.state == JobState.JOINING for job in answer.jobs)
    if not (coming or joining) and (paused := next((group for group in answer.groups if group.paused), None)):
        raise DaskSlurmError(paused.note)


def until_reached(run: RunDirectory, patience: float, show: Callable[[str], None]) -> tuple[str, ...]:
    """Wait for the fixed sizes that the cluster was started with. Returns the warnings of its jobs."""
    give_up, state = time.monotonic() + patience, "its head does not answer"
    for pause in store.pauses(first=0.1, longest=0.5):
        if outcome := run.read(Outcome):
            raise DaskSlurmError(f"the cluster has ended: {outcome.reason}", f"see {text.path(run.path)}")
        if (answer := control.ask(run, hellos.ListJobs)) and answer.groups:
            fixed = [(one, one.size.minimum) for one in answer.groups if one.size and one.size.idle_after is None]
            if all(group.nodes >= wanted for group, wanted in fixed):
                return answer.warnings
            check_prospects(answer)
            why = next((f" ({job.reason})" for job in answer.jobs if job.reason), "")
            state = f"{fixed[0][0].nodes} of {text.count(fixed[0][1], 'node')}{why}"
        show(state)
        if time.monotonic() > give_up:
            break
        time.sleep(pause)
    cause = f"the cluster's jobs had not come within {text.duration(patience)}: {state}"
    raise DaskSlurmError(cause, "allow a longer time-out", Status.NOT_READY)


def in_words(size: Size | None) -> str:
    if not size:
        return ""
    unit = "worker" if size.in_workers else "node"
    if size.idle_after is None:
        return text.count(size.minimum, unit)
    return (
        f"{size.minimum} or more {unit}s"
        if size.maximum is None
        else f"{size.minimum} to {text.count(size.maximum, unit)}"
    )
