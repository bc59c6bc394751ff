"""Submitting `up` as a batch job."""

import re
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from daskslurm import codec
from daskslurm.errors import UsageError
from daskslurm.jobs import lookup, scaling
from daskslurm.jobs.status import ClusterStatus, State
from daskslurm.rundir.paths import JobDirectory
from daskslurm.rundir.records import Submission
from daskslurm.settings import kinds, secret_flags
from daskslurm.settings.options import OPTIONS, Settings, flag
from daskslurm.slurm import batch, clusters, commands
from daskslurm.slurm import job as slurm_job
from daskslurm.slurm.job import SlurmJob
from daskslurm.slurm.script import directives, python, write

_NOT_ONE_JOB_HERE = re.compile(r"-[aW]|--(array|wait|test-only)(=|$)")


def _flags(given: Mapping[str, Any], settings: Settings) -> list[str]:
    """Return flags for the given options alone, since the job reads the same config files and variables."""
    flags = []
    for name, value in given.items():
        option = OPTIONS[name]
        if option.verb != "up" or value is None or option.kind in kinds.MAY_BE_SECRET:
            continue
        if option.kind is kinds.BOOLEAN:
            flags += [flag(name)] if getattr(settings, name) else []
        elif option.kind is kinds.PATH:
            flags.append(f"{flag(name)}={getattr(settings, name)}")
        else:
            items = value if isinstance(value, list | tuple) else [value]
            flags += [f"{flag(name)}={item}" for item in items]
    return flags


def script(given: Mapping[str, Any], settings: Settings, command: Sequence[str], to_keep: bool = False) -> str:
    if settings.local:
        raise UsageError("a submitted job cannot be local", "use `daskslurm up --local`")
    scaling.initial_requests(settings)
    arguments = [*_flags(given, settings), *(["--", *command] if command else [])]
    return write(settings, python(settings), arguments, secret_flags.as_variables(given), to_keep)


def submit(given: Mapping[str, Any], settings: Settings, command: Sequence[str]) -> ClusterStatus:
    content = script(given, settings, command)
    for argument in filter(_NOT_ONE_JOB_HERE.match, settings.sbatch_arg):
        raise UsageError(f"a job submitted with {argument} cannot be followed", "use --print, and sbatch the script")
    commands.require("sbatch")
    here = clusters.local()  # If the controller is away, this fails before a job exists.
    lookup.prune()
    submitted = batch.submit(content, directives(settings))
    if submitted.remarks:
        print(submitted.remarks, file=sys.stderr)
    job_id, _, cluster = submitted.job.partition(";")
    job = JobDirectory.of(cluster or here, job_id)
    try:
        job.create()
        job.write(Submission(time.time(), settings.mode, codec.plain(settings)))
    except BaseException:
        slurm_job.cancel(job.full_id)
        raise
    return ClusterStatus(job, State.PENDING, SlurmJob(job.id, "PENDING", "None"))
