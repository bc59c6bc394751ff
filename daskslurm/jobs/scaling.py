"""Asking a cluster for a size, from its options or while it runs."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from daskslurm import codec, polling, text
from daskslurm.errors import DaskSlurmError, Status, UsageError
from daskslurm.jobs import control
from daskslurm.protocol import hellos
from daskslurm.protocol.hellos import Answer, GroupRow
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import JobState, Outcome, Progress, Request, ScaleRequest, Size
from daskslurm.settings import groups, kinds
from daskslurm.settings.options import Settings
from daskslurm.slurm import script


def make_request(size: Size, group: str | None, cluster: Settings, given: Mapping[str, Any] = {}) -> ScaleRequest:
    """Build the request. Whatever can be known to be wrong is refused here, and not by a job."""
    label, settings = groups.settings_of(group, cluster, given)
    groups.nodes_in_a_job(settings)
    groups.own_resources(settings.worker_option)
    script.directives(settings)
    return ScaleRequest(size, label, codec.plain(settings))


def initial_requests(settings: Settings) -> tuple[ScaleRequest, ...]:
    sizes: dict[str, Size] = {}
    if settings.scheduler == "here" and settings.nodes:
        nodes = kinds.parse(kinds.whole(0), settings.nodes, "nodes")
        sizes[""] = Size(nodes, nodes)
    for group, least, most in map(kinds.node_range, settings.adapt):  # The last is from the strongest source.
        sizes[group] = Size(least, most, idle_after=settings.idle_after)
    return tuple(make_request(size, group or None, settings) for group, size in sizes.items())


def cluster_settings(run: RunDirectory) -> Settings:
    """Return the cluster's settings, with the mode that it has chosen. Raise if it cannot have further jobs."""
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


def send_request(
    run: RunDirectory, size: Size, group: str | None, given: Mapping[str, Any] = {}
) -> tuple[GroupRow, str]:
    """Ask for the size. Return the group as it stands, and a note if it cannot have that size."""
    settings = cluster_settings(run)
    request = make_request(size, group, settings, given)
    answer = _checked(run, control.ask(run, hellos.Scale, scaling=request))
    row = _row_of(request.group, answer)
    note = row.note
    if settings.has_workers and row is answer.groups[0] and size.maximum is not None:
        first = answer.jobs[0]
        if (count := first.workers if size.in_workers else first.nodes) > size.maximum:
            kept = text.count(count, "worker" if size.in_workers else "node")
            note = f"the first job, {first.job}, is never scaled away, so {kept} will stay"
    return row, note


def present_size(run: RunDirectory, group: str | None) -> Size:
    """Return the size that the group has now, with its jobs in the queue."""
    answer = _checked(run, control.ask(run, hellos.ListJobs))
    label = groups.settings_of(group, cluster_settings(run))[0]
    nodes = _row_of(label, answer).wanted_nodes
    return Size(nodes, nodes)


def _row_of(group: str | None, answer: Answer) -> GroupRow:
    return next((one for one in answer.groups if one.name == group), answer.groups[0])


def _checked(run: RunDirectory, answer: Answer | None) -> Answer:
    if answer and answer.refusal:
        raise UsageError(f"the cluster of job {run.job.id} has refused the request", answer.refusal)
    if not answer or answer.stopping or not answer.groups:
        how = "has stopped" if answer or run.read(Outcome) else "does not answer from this host"
        raise DaskSlurmError(f"the cluster of job {run.job.id} {how}", f"see `daskslurm status {run.job.id}`")
    return answer


def raise_if_paused(answer: Answer) -> None:
    """Raise the root cause if a group is paused and no more workers are on their way."""
    coming = any(group.wanted_nodes > group.nodes or group.held for group in answer.groups if not group.paused)
    joining = any(job.state == JobState.JOINING for job in answer.jobs)
    if not (coming or joining) and (paused := next((group for group in answer.groups if group.paused), None)):
        raise DaskSlurmError(paused.note)


def until_reached(run: RunDirectory, timeout: float, show: Callable[[str], None]) -> tuple[str, ...]:
    """Wait for the fixed sizes that the cluster was started with, and return the warnings of its jobs."""
    state = "its head does not answer"
    for _ in polling.poll(timeout, first=0.1, longest=0.5):
        if outcome := run.read(Outcome):
            raise DaskSlurmError(f"the cluster has ended: {outcome.reason}", f"see {text.path(run.path)}")
        if (answer := control.ask(run, hellos.ListJobs)) and answer.groups:
            fixed = [(one, one.size.minimum) for one in answer.groups if one.size and one.size.idle_after is None]
            if all(group.nodes >= wanted for group, wanted in fixed):
                return answer.warnings
            raise_if_paused(answer)
            why = next((f" ({job.reason})" for job in answer.jobs if job.reason), "")
            state = f"{fixed[0][0].nodes} of {text.count(fixed[0][1], 'node')}{why}"
        show(state)
    cause = f"the cluster's jobs had not come within {text.duration(timeout)}: {state}"
    raise DaskSlurmError(cause, "allow a longer time-out", Status.NOT_READY)


def in_words(size: Size | None) -> str:
    if not size:
        return ""
    unit = "worker" if size.in_workers else "node"
    if size.idle_after is None:
        return text.count(size.minimum, unit)
    if size.maximum is None:
        return f"{size.minimum} or more {unit}s"
    return f"{size.minimum} to {text.count(size.maximum, unit)}"
