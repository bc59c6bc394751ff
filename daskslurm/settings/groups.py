"""The settings of a job that joins a cluster: the cluster's, with those of its group over them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from daskslurm.errors import UsageError
from daskslurm.settings import resolve
from daskslurm.settings.options import OPTIONS, Settings, key

DEFAULT = "default"  # the group of a first job that names no preset
# A group that does not set these has the first job's.
OF_THE_FIRST_JOB = ("account", "time", "clusters", "setup")
# What a group's nodes are. They come from its preset and from config files, never from the first job.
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
    """The group's name as its preset spells it, and its settings. None is the first job's group."""
    plain, config = Settings(), given.get("config") or cluster.config
    label, asked = resolve.preset(group, config) if group not in (None, DEFAULT) and group else (None, {})
    own = resolve.resolve({"config": config, "preset": label, **given})
    asked |= {name: getattr(own, name) for name in given}
    values = {name: getattr(cluster, name) for name in OPTIONS}
    values |= {name: getattr(plain, name) for name in _NEVER_INHERITED}
    values["workers_per_node"] = cluster.workers_per_node or None
    if cluster.outside_slurm:  # there is no first job that they could be meant for
        values |= {name: getattr(cluster, name) for name in _OF_ONE_JOB}
    if label:
        values |= {name: getattr(own, name) for name in _SHAPE - set(_NEVER_INHERITED)}
    if label and not cluster.outside_slurm:  # Slurm knows them better
        values |= {name: getattr(plain, name) for name in OF_THE_FIRST_JOB}
    for name in asked:
        values[name] = _over(name, values[name], getattr(own, name))
    for name in (name for name in _SAME_EVERYWHERE if name in asked and asked[name] != "auto"):
        if values[name] != getattr(cluster, name):
            cause = f"{key(name)} is {values[name]} here, and {getattr(cluster, name)} in the cluster"
            raise UsageError(cause, "leave it out: a job takes it from the cluster that it joins")
    values |= {name: getattr(cluster, name) for name in _SAME_EVERYWHERE}
    values |= {name: getattr(plain, name) for name in ONLY_THE_FIRST_JOBS}
    if values["workers_per_node"] == 0:
        raise UsageError(f"group {label} has no workers", "name a preset whose workers-per-node is not 0")
    return label, dataclasses.replace(plain, **values)


def _over(name: str, inherited: Any, own: Any) -> Any:
    """Both may hold what a config file says, and that counts once."""
    if not OPTIONS[name].kind.repeats:
        return own
    if isinstance(own, dict):
        return inherited | own
    return (*inherited, *(item for item in own if item not in inherited)) if name not in _SHAPE else own


def resources(group: str, settings: Settings) -> tuple[str, ...]:
    """The names of the Dask resources that the group's workers have."""
    configured = [
        name.removeprefix(_RESOURCES) for name in settings.set | settings.worker_set if name.startswith(_RESOURCES)
    ]
    return tuple(dict.fromkeys([group, *own_resources(settings.worker_option), *configured]))


def own_resources(options: Mapping[str, Any]) -> dict[str, float]:
    """dask-cuda takes them as text too: "A=1 B=2"."""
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
