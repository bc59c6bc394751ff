"""The arguments of dask-jobqueue's `SLURMCluster`, and their defaults in Dask's config."""

import functools
import sys
from collections.abc import Mapping
from typing import Any

import dask

from daskslurm.settings import other_names, sources

# A section of Dask's config can set each of these. Its key `name` is the argument `job_name`.
CONFIGURABLE: dict[str, Any] = {
    **dict.fromkeys(["cores", "memory", "processes", "queue", "account", "job_cpu", "job_mem", "log_directory"]),
    **dict.fromkeys(["job_extra_directives", "job_directives_skip", "job_script_prologue", "worker_extra_args"]),
    **dict.fromkeys(["python", "interface", "local_directory", "shared_temp_directory", "scheduler_options"]),
    **dict.fromkeys(other_names.RENAMED),
    "job_name": "dask-worker",
    "walltime": "00:30:00",
    "death_timeout": 60,
    "shebang": "#!/usr/bin/env bash",
    "worker_command": "distributed.cli.dask_worker",
}
DEFAULTS = CONFIGURABLE | {
    **dict.fromkeys(["name", "config_name", "protocol", "security"]),
    "nanny": True,
    "silence_logs": "error",
}


def _section(config_name: str) -> dict[str, Any]:
    """Return what the section sets, by argument. As in dask-jobqueue, its other keys are ignored."""
    section = dask.config.get(f"jobqueue.{config_name}", None)
    values = {}
    for key, value in section.items() if isinstance(section, dict) else ():
        name = "job_name" if key == "name" else str(key).replace("-", "_")
        if name in ("walltime", "account", "project", "queue") and type(value) is int:
            written = sources.as_written(f"jobqueue.{config_name}.{key}", value)
            # YAML makes 1440 of 24:00, and those minutes are what its author meant. Slurm would take it for 24.
            value = value if written.count(":") == 1 else written
        if name in CONFIGURABLE:
            values[name] = value
    return values


def with_defaults(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the arguments that are None, and move each older spelling to its present one unless that is set."""
    given = {name: value for name, value in arguments.items() if value is not None}
    values = DEFAULTS | _section(given.get("config_name", "slurm")) | given
    for old, new in other_names.RENAMED.items():
        older = values.pop(old)
        values[new] = values[new] or older
    return values


def note_if_present() -> None:
    """Say that `Cluster` does not read the section. An import of dask-jobqueue fills it with mere defaults."""
    if any(value and value != CONFIGURABLE[name] for name, value in _section("slurm").items()):
        _note_once()


@functools.cache
def _note_once() -> None:
    note = "Cluster does not read jobqueue.slurm in Dask's config; daskslurm.SLURMCluster does"
    print(f"daskslurm: note: {note}", file=sys.stderr)
