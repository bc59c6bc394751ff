"""Translate the arguments of dask-jobqueue's `SLURMCluster` into our settings."""

import itertools
import math
import os
import re
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import dask
from distributed import Scheduler
from distributed.deploy.utils import nprocesses_nthreads
from distributed.security import Security

from daskslurm import text
from daskslurm.client import jobqueue_config, jobqueue_workers
from daskslurm.client.acquire import set_in_this_process
from daskslurm.errors import Mistakes, UsageError
from daskslurm.process import keywords
from daskslurm.settings import kinds, other_names, resolve, sources
from daskslurm.settings.options import OPTIONS, Settings

_REFUSED = {
    **{name: f"pass {name!r} through 'scheduler_options'" for name in ("host", "dashboard_address")},
    "job_cls": "leave it out, and shape the jobs with job_extra_directives and job_script_prologue",
    "scheduler_cls": "leave it out, and change the scheduler with scheduler_options={'preload': ...}",
}
# The `daskslurm` section of Dask's config must not change the request or the workers.
_NOT_FROM_OUR_CONFIG = (
    *("name", "adapt", "idle_timeout", "preset", "min_nodes", "max_requeues", "worker_option", "preload"),
    *("workers_per_node", "memory_limit"),
    *(name for name, option in OPTIONS.items() if option.verb == "submit"),
)
_SEVERAL_NODES = re.compile(r"(-N|--nodes=)(?!1(-1)?$)|-a|--array")
_TLS_FILES = ("ca-file", "scheduler.cert", "scheduler.key", "worker.cert", "worker.key")


@dataclass(frozen=True)
class Translation:
    settings: Settings
    worker_interface: str | None  # The one in `settings` is the scheduler's.
    security: Security | None
    log_directory: str | None
    header: str  # The directives are spelt as in dask-jobqueue.
    # These three describe one job, as dask-jobqueue counts when it scales.
    cores: int
    memory: int
    processes: int


def translate(given: Mapping[str, Any], mistakes: Mistakes) -> Translation:
    """Translate the arguments. Raise one error that names all that are wrong, and those already in `mistakes`."""
    _check_names(given, mistakes)
    arguments = jobqueue_config.with_defaults(given)
    replaced, worker_keywords = jobqueue_workers.flags(arguments, mistakes)
    arguments |= replaced | _job_size(arguments, mistakes)
    request, header = _request(arguments, mistakes)
    options = {"scheduler": "here", "local_directory": arguments["local_directory"] or None, **request}
    scheduler = dict(arguments["scheduler_options"] or {})
    security = _security(scheduler.pop("security", None) or arguments["security"], mistakes)
    protocol = arguments["protocol"] or scheduler.get("protocol") or ("tls" if security else "")
    for translate_part in (
        lambda: jobqueue_workers.options(arguments, worker_keywords, _time_limit(request)),
        lambda: _transport(str(protocol).removesuffix("://"), worker_keywords),
        lambda: _scheduler(scheduler, arguments["interface"], mistakes),
        lambda: _python(arguments["python"]),
        lambda: _start_timeout(arguments["death_timeout"]),
    ):
        with mistakes.gathering():
            options |= translate_part()
    for name in ("name", "local_directory"):
        if re.search(r"\$\(|`", str(arguments[name])):
            fix = "set a variable in job_script_prologue, and write $VARIABLE here"
            mistakes.append(UsageError(f"{name} holds a command, which would not be run", fix))
    ours = other_names.from_jobqueue(options, mistakes)
    parsed = resolve.parse(sources.Source("SLURMCluster()", ours, {}), mistakes)
    shebang = str(arguments["shebang"] or jobqueue_config.DEFAULTS["shebang"]).strip()
    if not shebang.startswith("#!"):
        mistakes.append(UsageError(f"bad value {shebang!r} for shebang", "write it as #!/bin/bash"))
    mistakes.raise_if_any()

    # The check of the TLS files does not take certificates that are in memory, so those are added afterwards.
    settings = resolve.resolve(set_in_this_process() | ours | ({"security": None} if security else {}))
    settings = replace(
        settings,
        **{name: parsed.get(name, getattr(Settings(), name)) for name in _NOT_FROM_OUR_CONFIG},
        shebang=shebang,
        worker_name=str(arguments["name"] or "SLURMCluster"),
    )
    settings = _like_this_process(settings)
    if security and protocol == "tls":
        files = {
            f"distributed.comm.tls.{key}": getattr(security, f"tls_{re.sub('[.-]', '_', key)}") for key in _TLS_FILES
        }
        settings = replace(settings, security="tls", set=settings.set | files)
    size = (arguments[name] for name in ("cores", "memory", "processes"))
    return Translation(settings, arguments["interface"] or None, security, arguments["log_directory"], header, *size)


def _check_names(given: Mapping[str, Any], mistakes: Mistakes) -> None:
    for name, value in given.items():
        if name in _REFUSED and value not in (None, Scheduler):
            mistakes.append(UsageError(f"SLURMCluster takes no {name}", _REFUSED[name]))
        elif name not in _REFUSED and name not in jobqueue_config.DEFAULTS:
            fix = f"the nearest is {text.nearest(name, jobqueue_config.DEFAULTS)!r}"
            mistakes.append(UsageError(f"SLURMCluster got an unexpected keyword argument {name!r}", fix))
    section = given.get("config_name")
    if section not in (None, "slurm") and not dask.config.get(f"jobqueue.{section}", None):
        mistakes.append(UsageError(f"Dask's config has no section jobqueue.{section}", "correct config_name"))


def _job_size(arguments: Mapping[str, Any], mistakes: Mistakes) -> dict[str, int]:
    """Return the cores, memory and processes. A wrong one gets a stand-in, so that the rest is still checked."""
    size = {"cores": 8, "memory": 24 * 10**9, "processes": 0}
    if arguments["cores"] is None or arguments["memory"] is None:
        example = f"SLURMCluster(cores={arguments['cores'] or 8}, memory={arguments['memory'] or '24GB'!r})"
        mistakes.append(UsageError("a job needs both cores and memory", f"write for example {example}"))
    for name, kind in (("cores", kinds.whole(1)), ("memory", kinds.SIZE), ("processes", kinds.whole(1))):
        with mistakes.gathering():
            if (value := arguments[name]) is not None:
                is_whole_float = isinstance(value, float) and value.is_integer()
                size[name] = kinds.parse(kind, int(value) if is_whole_float else value, name)
    return size | {"processes": size["processes"] or nprocesses_nthreads(size["cores"])[0]}


def _request(arguments: Mapping[str, Any], mistakes: Mistakes) -> tuple[dict[str, Any], str]:
    """Return the options for sbatch and the prologue, and the header that dask-jobqueue would write."""
    unit = "G" if arguments["memory"] >= 2**30 else "M"
    memory = f"{math.ceil(arguments['memory'] / 2 ** (30 if unit == 'G' else 20))}{unit}"
    logs = arguments["log_directory"] and f"{arguments['log_directory']}/{arguments['job_name'] or 'worker'}-%J"
    directives = {
        "job_name": ("-J ", arguments["job_name"]),
        "error": ("-e ", logs and f"{logs}.err"),
        "output": ("-o ", logs and f"{logs}.out"),
        "queue": ("-p ", arguments["queue"]),
        "account": ("-A ", arguments["account"]),
        "ntasks": ("-n ", 1),
        "job_cpu": ("--cpus-per-task=", str(arguments["job_cpu"] or arguments["cores"]).removesuffix(".0")),
        "job_mem": ("--mem=", memory if arguments["job_mem"] is None else arguments["job_mem"]),
        "walltime": ("-t ", arguments["walltime"]),
    }
    lines = {name: f"#SBATCH {flag}{value}" for name, (flag, value) in directives.items() if value not in (None, "")}
    skipped = _items(arguments["job_directives_skip"])
    lines = {name: line for name, line in lines.items() if not any(skip in line for skip in skipped)}
    extra = [f"#SBATCH {one}" for one in _items(arguments["job_extra_directives"])]
    extra = "\n".join(extra).splitlines()
    prologue = "\n".join(_items(arguments["job_script_prologue"])).splitlines()
    # sbatch also reads the prologue's directives, up to its first command.
    comments = itertools.takewhile(lambda line: line.strip()[:1] in ("", "#"), prologue)
    others = [*extra, *(line for line in comments if line.startswith("#SBATCH"))]
    options: dict[str, Any] = {name: str(directives[name][1]) for name in lines}
    with mistakes.gathering():
        for name in sorted(options.keys() & {"queue", "account"}):  # sbatch would have unquoted and split these.
            first, *rest = kinds.parse(kinds.ARGUMENTS, lines[name], name)
            options[name], others = first[2:], [*rest, *others]
        words = kinds.parse(kinds.ARGUMENTS, others, "job_extra_directives")
        options["job_extra_directives"] = others
        for word in words:
            if _SEVERAL_NODES.match(word) or not word.startswith("-"):
                fix = "each job has one node, so call scale(jobs=...)" if word[0] == "-" else "write it as --name=value"
                mistakes.append(UsageError(f"{word} in job_extra_directives has no meaning here", fix))
    return options | {"job_script_prologue": prologue}, "\n".join([*lines.values(), *extra])


def _time_limit(request: Mapping[str, Any]) -> str | None:
    """Return the time limit that Slurm gets. An extra directive overrides `walltime`."""
    words = kinds.ARGUMENTS.parse(request.get("job_extra_directives", ()))
    matches = (re.match(r"(?:-t|--time=)(.+)", word) for word in words)
    return next(reversed([match[1] for match in matches if match]), request.get("walltime"))


def _items(value: Any) -> list[str]:
    return [str(item) for item in ([value] if isinstance(value, str) else value or ()) if item]


def _security(security: object, mistakes: Mistakes) -> Security | None:
    if security is True:
        try:
            return Security.temporary()  # type: ignore[no-any-return]
        except ImportError:
            fix = "install it, or leave security out, since daskslurm keeps other accounts out by itself"
            mistakes.append(UsageError("security=True needs the package cryptography", fix))
    elif isinstance(security, Security):
        return security
    elif security:
        mistakes.append(UsageError("security is neither True nor a distributed.Security", "leave it out"))
    return None


def _transport(protocol: str, worker_keywords: Mapping[str, Any]) -> dict[str, Any]:
    if protocol in ("ucx", "ucxx"):
        fabrics = {"enable_infiniband": "ib", "enable_nvlink": "nvlink"}
        return {"mode": next((mode for keyword, mode in fabrics.items() if worker_keywords.get(keyword)), "ucx")}
    if protocol not in ("", "tcp", "tls"):
        raise UsageError(f"protocol {protocol!r} is not supported", "use tcp, tls or ucx")
    return {"mode": "tcp" if protocol else None, "security": "tls" if protocol == "tls" else None}


def _scheduler(options: dict[str, Any], interface: str | None, mistakes: Mistakes) -> dict[str, Any]:
    options.pop("protocol", None)
    ours = {name: options.pop(name, None) for name in ("scheduler_file", "idle_timeout")}
    host, own_interface = options.pop("host", None), options.pop("interface", interface)
    for name in options:
        with mistakes.gathering():
            keywords.check("scheduler_options", [name], Scheduler)
    try:  # An address stands for the interface that has it, and 0.0.0.0 leaves the choice to us.
        address = host and socket.gethostbyname(re.sub(r"^\w+://|:\d+$", "", str(host)))
    except (OSError, UnicodeError):
        raise UsageError(f"the host {host!r} in scheduler_options is unknown", "leave it out") from None
    if port := re.search(r":(\d+)$", str(host)):
        options["port"] = int(port[1])
    network = address if address and address != "0.0.0.0" else own_interface or None
    return ours | {"interface": network, "public_interface": network, "scheduler_options": options}


def _python(python: object) -> dict[str, Any]:
    line = re.sub(r"^srun\s+(?!-)", "", str(python or sys.executable).strip())  # We start it with srun anyway.
    if re.match(r"(\S*/)?(srun|mpirun|mpiexec)\s", line):
        fix = "write only what starts Python, and put srun's options in daskslurm.srun-arg in Dask's config"
        raise UsageError(f"python={line!r} would start a step within ours", fix)
    return {} if line == sys.executable else {"python": line}


def _start_timeout(death_timeout: object) -> dict[str, Any]:
    """A job already ends when it cannot reach its cluster, so a longer time-out only allows a slower start."""
    seconds = kinds.parse(kinds.DURATION, death_timeout or 0, "death_timeout")
    return {"start_timeout": seconds} if seconds > Settings().start_timeout else {}


def _like_this_process(settings: Settings) -> Settings:
    """Give the scheduler this process's Dask config and import paths, which it would share under dask-jobqueue."""
    stored = kinds.flatten(dask.config.merge(*dask.config.defaults, dask.config.collect()))
    stored = {sources.canonical(key): value for key, value in stored.items()}
    changed = {
        key: value
        for key, value in kinds.flatten(dask.config.config).items()
        if key.startswith(("distributed.", "array.", "dataframe.", "optimization."))
        and sources.is_json(value)
        and value != stored.get(sources.canonical(key))
    }
    paths = [os.path.abspath(path) for path in sys.path if not str(path).startswith((sys.prefix, sys.base_prefix))]
    variables = {"PYTHONPATH": os.pathsep.join(paths)} if paths else {}
    return replace(
        settings, scheduler_set=changed | settings.scheduler_set, scheduler_env=variables | settings.scheduler_env
    )
