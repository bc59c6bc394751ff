"""`up` as a batch job."""

import os
import re
import shlex
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from daskslurm.errors import UsageError
from daskslurm.jobs import lookup
from daskslurm.jobs.lookup import JobStatus
from daskslurm.rundir import paths
from daskslurm.rundir.paths import JobDirectory
from daskslurm.rundir.records import Submission
from daskslurm.settings import kinds, secret_flags
from daskslurm.settings.options import OPTIONS, Settings, flag
from daskslurm.slurm import batch, commands
from daskslurm.slurm import job as slurm_job
from daskslurm.slurm.queue import Entry

_NOT_ONE_JOB_HERE = re.compile(r"-[MaW]|--(clusters?|array|wait|test-only)(=|$)")


def directives(settings: Settings) -> list[str]:
    values = {name: getattr(settings, name) for name, option in OPTIONS.items() if option.directive}
    asked = [flag(name) if value is True else f"{flag(name)}={value}" for name, value in values.items() if value]
    # Without these, a site's defaults may refuse the requeue, or wipe the first run's log.
    implied = ["--requeue", "--open-mode=append"] if settings.max_requeues else []
    if settings.min_nodes:
        implied.append("--no-kill")
    for argument in settings.sbatch_arg:
        if not argument.startswith("-"):
            raise UsageError(f"the sbatch argument {argument!r} is no option", "write it as --sbatch-arg=--name=value")
    return [*asked, *implied, *settings.sbatch_arg]


def _flags(given: Mapping[str, Any], settings: Settings) -> list[str]:
    """Only what was given: the job reads the same config files and variables."""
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


def script(given: Mapping[str, Any], settings: Settings, command: Sequence[str]) -> str:
    if settings.local:
        raise UsageError("a submitted job cannot be local", "use `daskslurm up --local`")
    argv = [sys.executable, "-P", "-m", "daskslurm", "up", *_flags(given, settings)]
    if command:
        argv += ["--", *command]
    home = {paths.HOME_VARIABLE: str(paths.home())} if paths.HOME_VARIABLE in os.environ else {}
    lines = [*_exports(home), *settings.setup, *_exports(secret_flags.as_variables(given))]
    return batch.script(directives(settings), lines, argv)


def _exports(variables: Mapping[str, str]) -> list[str]:
    return [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]


def submit(given: Mapping[str, Any], settings: Settings, command: Sequence[str]) -> JobStatus:
    content = script(given, settings, command)
    for argument in filter(_NOT_ONE_JOB_HERE.match, settings.sbatch_arg):
        raise UsageError(f"a job submitted with {argument} cannot be followed", "use --print, and sbatch the script")
    commands.require("sbatch")
    cluster = slurm_job.cluster_name()
    lookup.everything()  # prunes, and fails before a job exists if the controller is away
    submitted = batch.submit(content, directives(settings))
    if submitted.remarks:
        print(submitted.remarks, file=sys.stderr)
    job = JobDirectory.of(cluster, submitted.job)
    try:
        job.create()
        job.write(Submission(time.time(), settings.mode))
    except BaseException:
        slurm_job.cancel(job.id)
        raise
    return JobStatus(job, lookup.PENDING, Entry(job.id, "PENDING", 0, None, None, "None"))
