"""The jobs of one cluster: which cluster this allocation is to join, and which allocations have."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from daskslurm import codec, text
from daskslurm.errors import DaskSlurmError, UsageError
from daskslurm.jobs import control, lookup, scaling, waiting
from daskslurm.jobs.status import ClusterStatus, State
from daskslurm.protocol.hellos import ExpectJob, Ping
from daskslurm.rundir import paths, store
from daskslurm.rundir.paths import JobDirectory, RunDirectory
from daskslurm.rundir.records import Contact, Jobs, JobState, Membership, Outcome, Request, ScaleRequest
from daskslurm.settings import groups
from daskslurm.settings.options import Settings, flag
from daskslurm.slurm import clusters, script, task
from daskslurm.slurm import job as slurm_job


@dataclass(frozen=True)
class Joining:
    settings: Settings
    group: str
    membership: Membership


class ClusterEnded(Exception):
    """The cluster that submitted this job has ended."""


def from_submitting_cluster() -> Joining | None:
    """Return how to join, if a cluster has submitted this job. The variable is unset, so that no job inherits it."""
    number, _, file = os.environ.pop(paths.SUBMISSION_VARIABLE, "").partition(":")
    if not file:
        return None
    run = RunDirectory(Path(file).parent)
    store.listing(run.path)
    if not (record := store.load_record(Path(file), ScaleRequest)):
        raise DaskSlurmError(f"this node does not see {text.path(file)}", f"all nodes must share {paths.HOME_VARIABLE}")
    if run.read(Outcome):
        raise ClusterEnded(f"the cluster of job {run.job.id} has ended, so this job is not needed")
    settings = replace(codec.load(Settings, record.settings), mode=scaling.cluster_settings(run).mode)
    if settings.is_jobqueue:  # The job's shell has filled in their variables.
        name, spill = os.environ.pop(script.WORKER_NAME_VARIABLE), os.environ.pop(script.LOCAL_DIRECTORY_VARIABLE)
        settings = replace(settings, worker_name=f"{name}-{int(number) - 1}", local_directory=spill or None)
    return Joining(settings, record.group or groups.DEFAULT, _reach(run, int(number)))


def check_options(given: Mapping[str, Any], command: Sequence[str]) -> None:
    if command:
        raise UsageError("a job that joins runs no command", "run it on the cluster with `daskslurm run`")
    if unused := [flag(name) for name in (*groups.ONLY_THE_FIRST_JOBS, "dry_run") if given.get(name)]:
        raise UsageError(f"{', '.join(unused)} would have no effect in a job that joins", "leave that out")


def from_options(job: str, given: Mapping[str, Any], timeout: float) -> Joining:
    """Return how to join that job. One in the queue is refused, since it could keep these nodes idle for hours."""
    found = lookup.find(job)
    if (found.job.id, found.job.cluster) == (task.job_id(), task.cluster_name()):
        raise UsageError(f"job {found.job.id} cannot join itself", "run this in another allocation")
    if found.state == State.PENDING:
        fix = f"submit this job with --dependency=after:{found.job.id}"
        raise DaskSlurmError(f"job {found.job.id} is still in the queue, so there is no cluster to join", fix)
    run = waiting.until_ready(found, timeout)[0].run
    assert run
    cluster = scaling.cluster_settings(run)
    label, settings = groups.settings_of(given.get("preset"), cluster, given)
    return Joining(replace(settings, worker_name=None), label or _first_group(run), _reach(run, 0))


def announce(job: JobDirectory, cluster: str, given: Mapping[str, Any]) -> None:
    """Tell a running cluster that this job is in the queue to join it. A bad setting is left for the job to report."""
    with suppress(DaskSlurmError):
        if run := lookup.find(cluster).run:
            label, settings = groups.settings_of(given.get("preset"), scaling.cluster_settings(run), given)
            group = label or _first_group(run)
            nodes = int(least) if (least := (settings.nodes or "").partition("-")[0]).isdecimal() else 1
            details = {"nodes": nodes, "group": group, "resources": groups.resources(group, settings)}
            control.ask(run, ExpectJob, job=job.id, cluster=job.cluster, **details)


def queued_to_join(cluster: ClusterStatus) -> list[JobDirectory]:
    """Return the jobs in the queue that `submit --join` has aimed at the cluster, even before it was ready."""
    names = {cluster.job.id, cluster.job.full_id}
    with suppress(store.Unreadable):
        names.add((cluster.stored_settings() or {}).get("name") or cluster.job.id)
    found = []
    for other in lookup.known_clusters(0):
        with suppress(store.Unreadable):
            if other.state is State.PENDING and (other.stored_settings() or {}).get("join") in names:
                found.append(other.job)
    return found


def _first_group(run: RunDirectory) -> str:
    request = run.read(Request)
    return request.group if request else groups.DEFAULT


def _reach(run: RunDirectory, submission_number: int) -> Membership:
    """Check that the head answers before any step starts, so that a job whose cluster has died ends at once."""
    contact = run.read(Contact)
    if not (contact and (control.ask(run, Ping) or control.ask(run, Ping))):
        where = f" at {', '.join(contact.addresses)} port {contact.port}" if contact else ""
        fix = "if it still runs, this node must be allowed to reach that host; see `daskslurm status`"
        raise DaskSlurmError(f"the cluster of job {run.job.id} does not answer{where}", fix)
    return Membership(run.job.id, str(run.path), contact, submission_number)


def allocations(job: str | None) -> dict[str, tuple[slurm_job.SlurmJob, str]]:
    """Map each node of the job and of its further jobs, as NODE or NODE@JOB, to its job and its own name."""
    try:
        first = lookup.allocation(job)
    except UsageError:
        found = lookup.find(job)
        if not (found.live and (found.stored_settings() or {}).get("scheduler") == "here"):
            raise
        nodes, run = {}, found.run
    else:
        nodes = {node: (first, node) for node in first.shares}
        run = JobDirectory.of(first.cluster or clusters.local(), first.id).latest_run()
    for row in ((run and not run.read(Outcome) and run.read(Jobs)) or Jobs()).jobs:
        if row.state not in (JobState.ENDED, JobState.FAILED):
            with suppress(DaskSlurmError):  # It has just left.
                held = slurm_job.running(f"{row.job};{row.cluster}")
                nodes |= {f"{node}@{row.job}": (held, node) for node in held.shares}
    if not nodes:
        raise DaskSlurmError("the cluster has no job that runs", "see `daskslurm status`")
    return nodes
