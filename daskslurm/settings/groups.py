"""Work out the settings of a job that joins a cluster: its group's settings override the cluster's."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from daskslurm.errors import UsageError
from daskslurm.settings import resolve
from daskslurm.settings.options import OPTIONS, Settings, key

DEFAULT = "default"  # the group of a first job that names no preset
# A group that does not set these has the first job's.
OF_THE_FIRST_JOB = ("account", "time", "clusters", "setup")
# These describe a group's nodes. They come from its preset and from config files, never from the first job.
_SHAPE = {
    *("device", "workers_per_node", "threads_per_worker", "memory_limit", "rmm_pool_size", "device_memory_limit"),
    *("worker_option", "srun_arg", "preset"),
    *(name for name, option in OPTIONS.items() if option.verb == "submit" and name not in OF_THE_FIRST_JOB),
}
_RESOURCES = "distributed.worker.resources."
_SAME_EVERYWHERE = ("mode", "security", "node_timeout")
_OF_ONE_JOB = ("dependency", "output", "error", "mail_type", "job_name")
_NEVER_INHERITED = ("nodes", "min_nodes", "interface", *_OF_ONE_JOB)
ONLY_THE_FIRST_JOBS = ("name", "adapt", "scheduler", "scheduler_file", "idle_timeout", "max_requeues", "requeue")


def of_first_job(cluster: Settings) -> str:
    return resolve.preset(cluster.preset, cluster.config)[0] if cluster.preset else DEFAULT


def settings_of(group: str | None, cluster: Settings, given: Mapping[str, Any] = {}) -> tuple[str | None, Settings]:
    """Return the group's name as its preset spells it, and its settings. A group of None is the first job's."""
    defaults = Settings()
    config = given.get("config") or cluster.config
    label, asked = resolve.preset(group, config) if group and group != DEFAULT else (None, {})
    own = resolve.resolve({"config": config, "preset": label, **given})
    asked |= {name: getattr(own, name) for name in given}
    values = {name: getattr(cluster, name) for name in OPTIONS}
    values |= {name: getattr(defaults, name) for name in _NEVER_INHERITED}
    values["workers_per_node"] = cluster.workers_per_node or None
    if cluster.outside_slurm:  # There is no first job that they could be meant for.
        values |= {name: getattr(cluster, name) for name in _OF_ONE_JOB}
    if label:
        values |= {name: getattr(own, name) for name in _SHAPE - set(_NEVER_INHERITED)}
    if label and not cluster.outside_slurm:  # They are read from Slurm's description of the first job.
        values |= {name: getattr(defaults, name) for name in OF_THE_FIRST_JOB}
    for name in asked:
        values[name] = _combine(name, values[name], getattr(own, name))
    for name in _SAME_EVERYWHERE:
        if asked.get(name, "auto") != "auto" and values[name] != getattr(cluster, name):
            cause = f"{key(name)} is {values[name]} here, and {getattr(cluster, name)} in the cluster"
            raise UsageError(cause, "leave it out: a job takes it from the cluster that it joins")
    values |= {name: getattr(cluster, name) for name in _SAME_EVERYWHERE}
    values |= {name: getattr(defaults, name) for name in ONLY_THE_FIRST_JOBS}
    if values["workers_per_node"] == 0:
        raise UsageError(f"group {label} has no workers", "name a preset whose workers-per-node is not 0")
    return label, dataclasses.replace(cluster, **values)


def _combine(name: str, inherited: Any, own: Any) -> Any:
    """Combine an inherited value with the group's own. An item that both got from a config file counts once."""
    if not OPTIONS[name].kind.repeats:
        return own
    if isinstance(own, dict):
        return inherited | own
    if name in _SHAPE:
        return own
    return (*inherited, *(item for item in own if item not in inherited))


def resources(group: str, settings: Settings) -> tuple[str, ...]:
    """Return the names of the Dask resources that the group's workers have."""
    # Dask reads the name in a variable in lower case.
    variables = [name.lower().removeprefix("dask_").replace("__", ".") for name in settings.env | settings.worker_env]
    keys = [*settings.set, *settings.worker_set, *variables]
    configured = [name.removeprefix(_RESOURCES) for name in keys if name.startswith(_RESOURCES)]
    return tuple(dict.fromkeys([group, *own_resources(settings.worker_option), *configured]))


def own_resources(options: Mapping[str, Any]) -> dict[str, float]:
    """Return the resources in the workers' options. dask-cuda also takes them as text, such as "A=1 B=2"."""
    given = options.get("resources") or {}
    try:
        pairs = [pair.split("=") for pair in given.replace(",", " ").split()] if isinstance(given, str) else given
        return {name: float(amount) for name, amount in dict(pairs).items()}
    except (TypeError, ValueError):
        raise UsageError(f"bad value {given!r} for resources", "write it as {'GPU': 1}") from None


def nodes_in_a_job(settings: Settings) -> int:
    if not (nodes := (settings.nodes or "1").strip()).isdecimal() or not int(nodes):
        raise UsageError(f"a group's jobs cannot have {nodes} nodes", "give its nodes as one whole number, 1 or more")
    return int(nodes)
