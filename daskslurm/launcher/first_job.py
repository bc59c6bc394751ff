"""What the user asked of Slurm for a cluster's first job, so that further jobs can ask for the same.

A site's filter may rewrite a job's partition or QOS, and refuse the rewritten name as input. So what was submitted
comes before what scontrol shows.
"""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from daskslurm import codec
from daskslurm.errors import DaskSlurmError
from daskslurm.rundir.paths import JobDirectory
from daskslurm.rundir.records import Request, Submission
from daskslurm.settings import sbatch_forms
from daskslurm.settings.options import OPTIONS, Settings
from daskslurm.slurm import clusters, job, script, shape
from daskslurm.slurm.job import SlurmJob

# Filters rewrite these options. Each has its short form here, if there is one.
_REWRITTEN = {"partition": "-p", "qos": "-q", "account": "-A", "constraint": "-C", "reservation": "", "wckey": ""}
# These #SBATCH options of the user's own script also suit a further job.
_COPIED_FROM_SCRIPT = re.compile(
    r"-x|--(comment|exclude|prefer|tmp|signal|nice|hint|threads-per-core|core-spec|gres-flags|[cg]pu-freq)(=|$)"
)
# These values of --sbatch-arg do not: they size the first job, are about it alone, or are found by other means.
_NOT_COPIED_FROM_SUBMIT = re.compile(
    r"-[NnwFGdbaoeWHJtpcqACML]|--(nodes|n?tasks[\w-]*|nodelist|nodefile|gpus[\w-]*|gres|cpus-per-\w+|mem[\w-]*|time"
    r"|tres-per-task|time-min|dependency|begin|deadline|hold|array|output|error|wait|mail-type|requeue|job-name"
    rf"|clusters?|exclusive|licenses|{'|'.join(_REWRITTEN)})(=|$)"
)
_MEMORY = ("mem", "mem_per_cpu", "mem_per_gpu")
# sbatch takes these variables as options, and they suit no further job.
_OF_ONE_JOB = re.compile(r"SBATCH_(ARRAY_INX|WAIT|REQUEUE|INPUT|OUTPUT|ERROR)")
# Every group takes these options from the first job.
_OF_THE_CLUSTER = re.compile(r"(SBATCH|SLURM)_CLUSTERS|SBATCH_(ACCOUNT|TIMELIMIT)")
# A job that is shaped like the first takes these from it too.
_OF_THE_SHAPE = re.compile(
    r"SBATCH_(PARTITION|QOS|CONSTRAINT|RESERVATION|WCKEY|GRES|GPUS\w*|CPUS_PER_GPU|TRES_PER_TASK|MEM_PER_\w+|EXCLUSIVE)"
)


def inherited_variables(has_first_job: bool, like_first: bool) -> dict[str, str]:
    """Return sbatch's environment, without the variables that the first job may have overridden."""
    dropped = [_OF_ONE_JOB]
    if has_first_job:
        dropped += [_OF_THE_CLUSTER, _OF_THE_SHAPE] if like_first else [_OF_THE_CLUSTER]
    return {name: value for name, value in os.environ.items() if not any(one.fullmatch(name) for one in dropped)}


def options(directory: JobDirectory, request: Request) -> list[dict[str, Any]]:
    """Return versions of the options of `submit` for one node like the first job's, in the order to try them.

    The first version holds nothing that may be a misreading, since sbatch might well accept that.
    """
    held = job.running(directory.full_id)
    shown = _as_shown(held, request)
    variables = _in_variables(held, os.environ)
    sees_variables = os.environ.get("SLURM_EXPORT_ENV", "ALL").startswith("ALL")
    record = directory.read(Submission)
    if record and record.settings:
        submitted = codec.load(Settings, record.settings)
        shown |= _as_submitted(submitted, shown["sbatch_arg"])
        in_script, certain = {}, _named(script.directives(submitted))
        is_complete = sees_variables and not variables
    else:
        line, directives = job.submit_line(held), _directives(held)
        shown["sbatch_arg"] += tuple(filter(_COPIED_FROM_SCRIPT.match, directives))
        in_script, certain = _named(directives), _named(_options_in(line, held))
        if line and sees_variables:  # Otherwise nothing tells whether the script's values were overridden.
            certain = {name: value for name, value in in_script.items() if name not in variables} | certain
        is_complete = False
    named = in_script | variables | certain
    if wckey := named.get("wckey"):  # scontrol shows it only where the site tracks it.
        shown["sbatch_arg"] = (f"--wckey={wckey}", *shown["sbatch_arg"])

    rewritten = [name for name in _REWRITTEN if name in OPTIONS]
    only_named = shown | {name: named.get(name) for name in rewritten}
    only_named["account"] = named.get("account") or shown["account"]
    first = only_named if is_complete else shown | {name: certain[name] for name in rewritten if name in certain}
    versions = [first, only_named, shown]
    return [version for index, version in enumerate(versions) if version not in versions[:index]]


def _as_shown(held: SlurmJob, request: Request) -> dict[str, Any]:
    own = ("nodes", "output", "error", "job_name")
    shown = {name: getattr(Settings, name) for name, one in OPTIONS.items() if one.verb == "submit" and name not in own}
    node = next(iter(held.components[0]), "")
    shown |= shape.of(held, node) | {"clusters": held.cluster if clusters.options(held.cluster) else None}
    if cpus := request.node_cpus.get(node):
        shown |= {"hint": "nomultithread", "cpus_per_task": shown["cpus_per_task"] and str(cpus)}
    return shown


def _as_submitted(submitted: Settings, shown_arguments: tuple[str, ...]) -> dict[str, Any]:
    """Return the options that `submit` has recorded, and that scontrol does not show as they were given."""
    arguments = sbatch_forms.joined(submitted.sbatch_arg)
    copied = [word for word in arguments if not _NOT_COPIED_FROM_SUBMIT.match(word)]
    names = ["setup", "exclude", "signal"]
    if not any(word.startswith("--mem") for word in arguments):  # Some sites refuse their own default.
        names += _MEMORY
    return {name: getattr(submitted, name) for name in names} | {"sbatch_arg": (*shown_arguments, *copied)}


def _is_batch(held: SlurmJob) -> bool:
    return held.asked.get("BatchFlag", "0") != "0"


def _directives(held: SlurmJob) -> list[str]:
    """Return the options in the #SBATCH lines of the job's script, up to any second component."""
    words: list[str] = []
    with suppress(DaskSlurmError, ValueError):
        for line in job.batch_script(f"{held.id};{held.cluster}").splitlines() if _is_batch(held) else ():
            if re.match(r"\s*[^#\s]|#SBATCH\s+(hetjob|packjob)", line):
                break
            if line.startswith("#SBATCH"):
                words += [word for word in sbatch_forms.words(line) if word.startswith("-")]
    return words


def _options_in(line: str, held: SlurmJob) -> list[str]:
    """Return the options of a submit line. Slurm keeps it without its quotes, so the command is found by its name."""
    commands = (os.path.basename(held.asked.get("Command", "")), "daskslurm", "--", ":")
    words = line.split()[1:]
    ends = (at for at, word in enumerate(words) if os.path.basename(word) in filter(None, commands) or "--wrap" in word)
    return sbatch_forms.joined(words[: next(ends, len(words))])


def _named(words: Iterable[str]) -> dict[str, str]:
    """Return the values of the options that filters rewrite. A long option may be abbreviated."""
    named = {}
    for word in words:
        given, _, value = word.removeprefix("--").partition("=")
        for name, short in _REWRITTEN.items():
            if word.startswith("--") and value and name.startswith(given):
                named[name] = value
            elif short and word.startswith(short):
                named[name] = word.removeprefix(short)
    return named


def _in_variables(held: SlurmJob, environ: Mapping[str, str]) -> dict[str, str]:
    prefixes = ("SBATCH",) if _is_batch(held) else ("SLURM", "SALLOC")
    values = ((name, environ.get(f"{prefix}_{name.upper()}")) for prefix in prefixes for name in _REWRITTEN)
    return {name: value for name, value in values if value}
