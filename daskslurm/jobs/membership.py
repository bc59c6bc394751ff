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
from daskslurm.protocol.hellos import Ping
from daskslurm.rundir import paths, store
from daskslurm.rundir.paths import JobDirectory, RunDirectory
from daskslurm.rundir.records import Contact, GroupSettings, Jobs, JobState, Membership, Outcome, Request
from daskslurm.settings import groups
from daskslurm.settings.options import Settings, flag
from daskslurm.slurm import clusters, task
from daskslurm.slurm import job as slurm_job


@dataclass(frozen=True)
class Joining:
    settings: Settings
    group: str
    membership: Membership


class NotNeeded(Exception):
    """The cluster that submitted this job has ended."""


def as_ordered() -> Joining | None:
    """In a job that a cluster has submitted. The variable goes, so that no task's own job inherits it."""
    number, _, file = os.environ.pop(paths.ORDER_VARIABLE, "").partition(":")
    if not file:
        return None
    run = RunDirectory(Path(file).parent)
    store.listing(run.path)
    if not (record := store.load_record(Path(file), GroupSettings)):
        raise DaskSlurmError(f"this node does not see {text.path(file)}", f"all nodes must share {paths.HOME_VARIABLE}")
    if run.read(Outcome):
        raise NotNeeded(f"the cluster of job {run.job.id} has ended, so this job is not needed")
    settings = replace(codec.load(Settings, record.settings), mode=scaling.cluster_settings(run).mode)
    return Joining(settings, record.group, _reach(run, int(number)))


def check_options(given: Mapping[str, Any], command: Sequence[str]) -> None:
    if command:
        raise UsageError("a job that joins runs no command", "run it on the cluster with `daskslurm run`")
    if unused := [flag(name) for name in (*groups.ONLY_THE_FIRST_JOBS, "dry_run") if given.get(name)]:
        raise UsageError(f"{', '.join(unused)} would have no effect in a job that joins", "leave that out")


def as_given(job: str, given: Mapping[str, Any], patience: float) -> Joining:
    """The cluster may be starting. One that is in the queue could keep this job's nodes idle for hours."""
    found = lookup.find(job)
    if (found.job.id, found.job.cluster) == (task.job_id(), task.cluster_name()):
        raise UsageError(f"job {found.job.id} cannot join itself", "run this in another allocation")
    if found.state == lookup.PENDING:
        fix = f"submit this job with --dependency=after:{found.job.id}"
        raise DaskSlurmError(f"job {found.job.id} is still in the queue, so there is no cluster to join", fix)
    run = waiting.until_ready(found, patience)[0].run
    assert run
    cluster = scaling.cluster_settings(run)
    label, settings = groups.settings_of(given.get("preset"), cluster, given)
    return Joining(settings, label or _first_group(run), _reach(run, 0))


def _first_group(run: RunDirectory) -> str:
    request = run.read(Request)
    return request.group if request else groups.DEFAULT


def _reach(run: RunDirectory, order: int) -> Membership:
    """Before any step starts, so that a job whose cluster has died ends within seconds."""
    contact = run.read(Contact)
    if not (contact and (control.ask(run, Ping) or control.ask(run, Ping))):
        where = f" at {', '.join(contact.addresses)} port {contact.port}" if contact else ""
        fix = "if it still runs, this node must be allowed to reach that host; see `daskslurm status`"
        raise DaskSlurmError(f"the cluster of job {run.job.id} does not answer{where}", fix)
    return Membership(run.job.id, str(run.path), contact, order)


def allocations(job: str | None) -> dict[str, tuple[slurm_job.Job, str]]:
    """Every node that the job and its cluster's further jobs hold, as NODE or NODE@JOB: its job and its own name."""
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
            with suppress(DaskSlurmError):  # it has just left
                held = slurm_job.running(f"{row.job};{row.cluster}")
                nodes |= {f"{node}@{row.job}": (held, node) for node in held.shares}
    if not nodes:
        raise DaskSlurmError("the cluster has no job that runs", "see `daskslurm status`")
    return nodes
