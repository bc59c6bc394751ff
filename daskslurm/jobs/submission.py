"""`up` as a batch job."""

import os
import re
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from daskslurm import codec
from daskslurm.errors import UsageError
from daskslurm.jobs import lookup
from daskslurm.jobs.lookup import JobStatus
from daskslurm.rundir import paths
from daskslurm.rundir.paths import JobDirectory
from daskslurm.rundir.records import Submission
from daskslurm.settings import kinds, sbatch_forms, secret_flags
from daskslurm.settings.options import OPTIONS, Settings, flag
from daskslurm.slurm import batch, clusters, commands, nodes
from daskslurm.slurm import job as slurm_job
from daskslurm.slurm.queue import Entry

_NOT_ONE_JOB_HERE = re.compile(r"-[aW]|--(array|wait|test-only)(=|$)")
# What picks Python and sets Dask up. A job that starts with a clean environment still gets these.
_CARRIED = re.compile(r"PATH|LD_LIBRARY_PATH|VIRTUAL_ENV|CONDA_PREFIX|(PYTHON|DASK_|UCX_)\w+", re.ASCII)


def directives(settings: Settings) -> list[str]:
    values = {name: getattr(settings, name) for name, option in OPTIONS.items() if option.directive}
    asked = [flag(name) if value is True else f"{flag(name)}={value}" for name, value in values.items() if value]
    # Without these, a site's defaults may refuse the requeue, or wipe the first run's log.
    implied = ["--requeue", "--open-mode=append"] if settings.max_requeues else []
    if settings.min_nodes:
        implied.append("--no-kill")
    others = sbatch_forms.joined(settings.sbatch_arg)
    for argument in others:
        if not argument.startswith("-"):
            raise UsageError(f"the sbatch argument {argument!r} is no option", "write it as --sbatch-arg=--name=value")
    return [*asked, *implied, *others]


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


def script(given: Mapping[str, Any], settings: Settings, command: Sequence[str], to_keep: bool = False) -> str:
    """A script that is printed to be kept holds none of this shell's variables, which may be secrets."""
    if settings.local:
        raise UsageError("a submitted job cannot be local", "use `daskslurm up --local`")
    argv = [_python(settings), "-P", "-m", "daskslurm", "up", *_flags(given, settings)]
    if command:
        argv += ["--", *command]
    home = {paths.HOME_VARIABLE: str(paths.home())} if paths.HOME_VARIABLE in os.environ else {}
    chosen = any(word.startswith("--export") for word in settings.sbatch_arg)
    carried = [] if to_keep or chosen else _carried()
    if to_keep and not chosen and not os.environ.get("SBATCH_EXPORT", "ALL").startswith("ALL"):
        print("daskslurm: warning: jobs here start with a clean environment; use sbatch --export=ALL", file=sys.stderr)
    lines = [*carried, *_exports(home), *settings.setup, *_exports(secret_flags.as_variables(given))]
    return batch.script(directives(settings), lines, argv)


def _python(settings: Settings) -> str:
    """This one, unless the nodes cannot run it."""
    cluster = clusters.asked_for(directives(settings))
    if "," in cluster or cluster == "all" or any(re.match("-p|--partition", word) for word in settings.sbatch_arg):
        return sys.executable
    theirs = nodes.foreign_architecture(settings.partition or os.environ.get("SBATCH_PARTITION"), cluster)
    if theirs and not settings.setup:
        cause = f"this Python is built for {os.uname().machine}, and the nodes are {theirs}"
        raise UsageError(cause, f"make an environment for {theirs}, and pass --setup 'source ENV/bin/activate'")
    return "python" if theirs else sys.executable


def _carried() -> list[str]:
    """A site's filter can set --export unseen, so the job finds out for itself."""
    exports = _exports({name: value for name, value in os.environ.items() if _CARRIED.fullmatch(name)})
    return ["if [[ ${SLURM_EXPORT_ENV-ALL} != ALL* ]]; then", *exports, "fi"] if exports else []


def _exports(variables: Mapping[str, str]) -> list[str]:
    return [f"export {name}={batch.shell_word(value)}" for name, value in variables.items()]


def submit(given: Mapping[str, Any], settings: Settings, command: Sequence[str]) -> JobStatus:
    content = script(given, settings, command)
    for argument in filter(_NOT_ONE_JOB_HERE.match, settings.sbatch_arg):
        raise UsageError(f"a job submitted with {argument} cannot be followed", "use --print, and sbatch the script")
    commands.require("sbatch")
    here = clusters.local()  # fails before a job exists if the controller is away
    lookup.everything()  # prunes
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
    return JobStatus(job, lookup.PENDING, Entry(job.id, "PENDING", 0, None, None, "None"))
