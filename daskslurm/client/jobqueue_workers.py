"""Translate what dask-jobqueue would put on the command line of `dask worker` into our options."""

import os
import shlex
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from dask.utils import format_bytes, parse_timedelta

from daskslurm.errors import Mistakes, UsageError
from daskslurm.settings import groups, kinds, sbatch_forms
from daskslurm.slurm import shape

_DEVICES = {
    **dict.fromkeys(["distributed.cli.dask_worker", "dask worker"], "cpu"),
    "dask cuda worker": "gpu",
    **dict.fromkeys(["dask_cuda.cli", "dask_cuda.cli worker", "dask_cuda.cli.dask_cuda_worker"], "gpu"),
}
# These flags replace the argument of SLURMCluster that has the same meaning.
_ARGUMENTS = {
    **{name: name for name in ("nthreads", "memory_limit", "name", "nanny", "death_timeout")},
    **{name: name for name in ("local_directory", "interface", "protocol")},
    **dict.fromkeys(["nworkers", "nprocs"], "nworkers"),
}
# These are keywords of Dask's Nanny and Worker, and then those of dask-cuda's CUDAWorker.
_KEYWORDS = {
    *("resources", "preload", "preload_nanny", "worker_port", "nanny_port", "dashboard", "dashboard_address"),
    *("lifetime", "lifetime_stagger", "lifetime_restart"),
}
_CUDA_KEYWORDS = {
    *("rmm_maximum_pool_size", "rmm_managed_memory", "rmm_async", "rmm_release_threshold", "rmm_log_directory"),
    *("rmm_track_allocations", "enable_cudf_spill", "cudf_spill_stats", "pre_import", "enable_rdmacm"),
    *("enable_tcp_over_ucx", "enable_infiniband", "enable_nvlink", "rmm_pool_size", "device_memory_limit"),
}
_FIXES = {
    **dict.fromkeys(["host", "listen_address", "contact_address"], "write interface= with a name or a subnet"),
    **dict.fromkeys(["tls_ca_file", "tls_cert", "tls_key"], "write security=Security(...)"),
    "worker_class": "change the workers with --preload or a WorkerPlugin",
    "scheduler_file": "write scheduler_options={'scheduler_file': ...}",
}
_OTHER_FIX = "leave it out; a preload's own arguments go in distributed.worker.preload-argv"


def flags(arguments: Mapping[str, Any], mistakes: Mistakes) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the arguments that `worker_extra_args` replaces, with the kind of worker, and the workers' keywords."""
    command = _line(arguments["worker_command"] or "dask worker")
    if command not in _DEVICES:
        fix = "use distributed.cli.dask_worker or dask_cuda.cli, and put your own code in a --preload"
        mistakes.append(UsageError(f"worker_command {command!r} cannot be run", fix))
    replaced: dict[str, Any] = {"device": _DEVICES.get(command, "cpu")}
    known = _KEYWORDS | (_CUDA_KEYWORDS if replaced["device"] == "gpu" else set())
    keywords: dict[str, Any] = {}
    try:  # dask-jobqueue joins the items, and the job's shell splits them.
        words = sbatch_forms.joined(shlex.split(_line(arguments["worker_extra_args"] or "")))
    except ValueError:
        words = []
        mistakes.append(UsageError("worker_extra_args has an open quote", "close it"))
    for word in words:
        flag, has_value, typed = word.partition("=")
        name = flag.removeprefix("--").removeprefix("no-").replace("disable-", "enable-").replace("-", "_")
        value = typed if has_value else not flag.startswith(("--no-", "--disable-"))
        if name in _ARGUMENTS:
            replaced[_ARGUMENTS[name]] = value
        elif name not in known:
            mistakes.append(
                UsageError(f"{flag} in worker_extra_args has no meaning here", _FIXES.get(name, _OTHER_FIX))
            )
        elif name.startswith("preload") and "$" not in os.path.expandvars(typed):
            keywords.setdefault(name, []).append(os.path.expanduser(os.path.expandvars(typed)))
        elif "$" in typed:
            mistakes.append(UsageError(f"{flag} in worker_extra_args names a variable", "write its value"))
        else:
            keywords["port" if name == "nanny_port" else name] = kinds.literal(typed) if has_value else value
    with mistakes.gathering():
        if "resources" in keywords:
            keywords["resources"] = groups.own_resources(keywords)
    return replaced, keywords


def _line(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def options(arguments: Mapping[str, Any], keywords: dict[str, Any], time: str | None) -> dict[str, Any]:
    """Return our options for the workers. `arguments` has the numbers parsed, and what the flags have replaced."""
    cores, memory, processes = arguments["cores"], arguments["memory"], arguments["processes"]
    if processes > cores and "nthreads" not in arguments:
        raise UsageError(f"{processes} processes on {cores} cores would have no thread", "lower processes")
    threads = kinds.parse(kinds.whole(1), arguments.get("nthreads", cores // processes), "--nthreads")
    limit = arguments.get("memory_limit", format_bytes(memory // processes))
    # As Dask's own keywords, these two are not checked against what the job holds.
    keywords = keywords | {"nthreads": threads}
    if size := kinds.parse(kinds.MEMORY_LIMIT, limit, "--memory-limit"):
        keywords["memory_limit"] = size
    if _is_for_time_limit(keywords, time):
        keywords = {name: value for name, value in keywords.items() if not name.startswith("lifetime")}
    ours = {"device": arguments["device"], "threads_per_worker": threads, "memory_limit": limit}
    if arguments["device"] == "gpu":  # dask-cuda starts a worker for each GPU.
        ours |= {name: keywords.pop(name, None) for name in ("rmm_pool_size", "device_memory_limit")}
    else:
        ours["processes"] = kinds.parse(kinds.whole(1), arguments.get("nworkers", processes), "--nworkers")
    if not arguments["nanny"]:  # Without a nanny, tasks can start processes, and nothing enforces the limit.
        ours["worker_set"] = {"distributed.worker.daemon": False, "distributed.worker.memory.terminate": False}
    return ours | {"worker_option": keywords}


def _is_for_time_limit(keywords: Mapping[str, Any], time: str | None) -> bool:
    """Return whether the lifetime only retires workers ahead of the time limit, for which we drain the job."""
    try:
        lifetime, _ = (parse_timedelta(keywords.get(name, 0)) for name in ("lifetime", "lifetime_stagger"))
    except (ValueError, KeyError, IndexError):
        raise UsageError("--lifetime or --lifetime-stagger is no duration", "write it as 55m") from None
    with suppress(ValueError):  # A bad walltime is reported by itself.
        limit = 60 * shape.minutes(kinds.SLURM_TIME.parse(time))
        return not keywords.get("lifetime_restart") and bool(lifetime >= limit / 2)
    return False
