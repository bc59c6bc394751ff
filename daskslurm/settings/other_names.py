"""Translate the names that dask-jobqueue and `dask worker` have for our options."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from daskslurm.errors import Mistakes, UsageError
from daskslurm.settings import kinds

# Each of these keywords of dask-jobqueue matches exactly one of our options.
_SAME = {
    "cores": "cpus_per_task",
    "memory": "mem",
    "processes": "workers_per_node",
    "queue": "partition",
    "project": "account",
    "walltime": "time",
    "job_cpu": "cpus_per_task",
    "job_mem": "mem",
    "job_extra_directives": "sbatch_arg",
    "job_script_prologue": "setup",
    "scheduler_options": "scheduler_option",
}
# dask-jobqueue still takes these older spellings.
RENAMED = {
    "project": "account",
    "extra": "worker_extra_args",
    "job_extra": "job_extra_directives",
    "env_extra": "job_script_prologue",
    "header_skip": "job_directives_skip",
}
_OVERRIDDEN_BY = {"cores": "job_cpu", "memory": "job_mem"}
_EQUIVALENTS = {
    **{name: ours.replace("_", "-") for name, ours in _SAME.items()},
    "n_workers": "nodes and workers-per-node",
    "nworkers": "workers-per-node",
    "nthreads": "threads-per-worker",
    "worker_extra_args": "worker-option, with the keywords of Dask's Nanny and Worker",
    "worker_command": "device, which chooses between Dask's workers and dask-cuda's",
    "config_name": "preset",
    "resources": "worker-option resources={...}",
    "lifetime": "worker-option lifetime=...",
    "dashboard_address": "scheduler-option dashboard_address=...",
    "death_timeout": "start-timeout and node-timeout",
    "log_directory": "output for the job log, and `daskslurm logs` for the workers'",
    "protocol": "mode",
    "shared_temp_directory": "the variable DASKSLURM_HOME",
    "nanny": "nothing: every worker has a nanny",
    "shebang": "nothing: the script is bash's, and setup adds lines to it",
    "job_directives_skip": "nothing: the script has only the directives that you ask for",
    "silence_logs": "nothing: Dask's logs go to `daskslurm logs`",
}


def equivalent(name: str) -> str | None:
    """Return the fix for an option name of another tool, or None if the name is unknown."""
    keyword = name.lstrip("-").replace("-", "_")
    ours = _EQUIVALENTS.get(keyword) or _EQUIVALENTS.get(RENAMED.get(keyword, ""))
    return ours and f"its equivalent here is {ours}"


def as_keyword(spelling: object) -> str:
    return str(spelling).strip().lower().replace("-", "_")


def from_jobqueue(typed: Mapping[str, Any], mistakes: Mistakes) -> dict[str, Any]:
    """Return the keywords under our names, and add an error to `mistakes` for each that is wrong."""
    keywords = {as_keyword(name): value for name, value in typed.items()}
    spellings = Counter(map(as_keyword, typed))
    if twice := [name for name in typed if spellings[as_keyword(name)] > 1]:
        mistakes.append(UsageError(f"{' and '.join(twice)} are the same option", "pass one of them"))
    ours = {name: value for name, value in keywords.items() if name not in _SAME}
    theirs = {name: value for name, value in keywords.items() if name in _SAME and value is not None}
    if isinstance(ours.get("security"), bool):
        del ours["security"]
        fix = "leave it out: auth keeps other accounts out"
        mistakes.append(UsageError("security is one of auth, tls and none here", fix))
    for name, value in theirs.items():
        if _OVERRIDDEN_BY.get(name) in theirs:
            continue
        with mistakes.gathering():
            if ours.get(_SAME[name]) is not None:
                raise UsageError(f"{name} and {_SAME[name]} are the same option", "pass one of them")
            # The size is given in bytes, since a GB is 10**9 bytes to Dask and 2**30 to Slurm.
            ours[_SAME[name]] = f"{kinds.parse(kinds.SIZE, value, name)}B" if name == "memory" else value
    return ours
