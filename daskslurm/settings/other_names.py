"""The names that dask-jobqueue and `dask worker` have for our options."""

from collections.abc import Mapping
from typing import Any

from daskslurm.errors import UsageError
from daskslurm.settings import kinds

# dask-jobqueue's keywords that mean one thing here.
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
_OVERRIDDEN_BY = {"cores": "job_cpu", "memory": "job_mem"}
_EQUIVALENTS = {
    **{name: ours.replace("_", "-") for name, ours in _SAME.items()},
    "n_workers": "nodes and workers-per-node",
    "nworkers": "workers-per-node",
    "nthreads": "threads-per-worker",
    "job_extra": "sbatch-arg",
    "env_extra": "setup",
    "worker_extra_args": "worker-option, with the keywords of Dask's Nanny and Worker",
    "extra": "worker-option, with the keywords of Dask's Nanny and Worker",
    "worker_command": "device, which chooses between Dask's workers and dask-cuda's",
    "config_name": "preset",
    "header_skip": "nothing: the script has only the directives that you ask for",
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
    """The fix for a name that another tool has."""
    ours = _EQUIVALENTS.get(name.lstrip("-").replace("-", "_"))
    return ours and f"its equivalent here is {ours}"


def from_jobqueue(keywords: Mapping[str, Any]) -> dict[str, Any]:
    ours = {name: value for name, value in keywords.items() if name not in _SAME}
    theirs = {name: value for name, value in keywords.items() if name in _SAME and value is not None}
    if isinstance(ours.get("security"), bool):
        raise UsageError("security is one of auth, tls and none here", "leave it out: auth keeps other accounts out")
    for name, value in theirs.items():
        if _OVERRIDDEN_BY.get(name) in theirs:
            continue
        if ours.get(_SAME[name]) is not None:
            raise UsageError(f"{name} and {_SAME[name]} are the same option", "pass one of them")
        ours[_SAME[name]] = _in_bytes(value) if name == "memory" else value
    return ours


def _in_bytes(memory: object) -> str:
    """To Dask a GB is 10**9 bytes, and to Slurm 2**30."""
    try:
        return f"{kinds.SIZE.parse(memory)}B"
    except ValueError as error:
        raise UsageError(f"bad value {memory!r} for memory", str(error)) from None
