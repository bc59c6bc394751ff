"""These functions build the environment of the scheduler, the workers and the command."""

import base64
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from daskslurm.errors import UsageError
from daskslurm.plan.model import Role
from daskslurm.rundir import paths
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import Request
from daskslurm.settings import kinds, limits, sources
from daskslurm.slurm import task

# Dask hands config to a child process in this variable. Unlike DASK_A__B it keeps letter case and types.
_INHERITED = "DASK_INTERNAL_INHERIT_CONFIG"


def for_role(role: Role, run: RunDirectory, request: Request, defaults: Mapping[str, Any]) -> dict[str, str]:
    """Return a role's environment. `defaults` is Dask config that the role's own may replace."""
    environ = _with_config(request.job_variables | dict(os.environ), {**defaults, **role.config}, {"rmm.pool-size"})
    ours = {paths.HOME_VARIABLE: str(paths.home()), paths.RUN_VARIABLE: str(run.path)}
    if not run.job.is_local:  # The agents hold all of the job, so any other srun would wait for ever.
        ours["SLURM_OVERLAP"] = "1"
    return environ | ours | role.env


def _with_config(environ: Mapping[str, str], config: Mapping[str, Any], unset: Iterable[str] = ()) -> dict[str, str]:
    earlier = json.loads(base64.urlsafe_b64decode(environ.get(_INHERITED, "e30=")))
    # Dask lets its variables beat inherited config, and a flag must beat a variable.
    beaten = {*map(sources.canonical, config), *unset}
    kept = {
        name: value
        for name, value in environ.items()
        if not (name.startswith("DASK_") and sources.variable_key(name) in beaten)
    }
    return kept | config_variables(_without_empty_sections(kinds.flatten(earlier) | dict(config)))


def _without_empty_sections(config: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the empty sections that have keys under them, since Dask cannot set a key under None."""
    keys = [sources.canonical(key).split(".") for key in config]
    sections = {".".join(parts[:depth]) for parts in keys for depth in range(1, len(parts))}
    return {
        key: value for key, value in config.items() if value not in (None, {}) or sources.canonical(key) not in sections
    }


def config_variables(config: Mapping[str, Any]) -> dict[str, str]:
    """Encode config as variables. What does not fit in the inherited config gets its own, the largest first."""
    sizes = {key: len(json.dumps({key: value})) for key, value in config.items()}
    excess = sum(sizes.values()) - limits.MOST_OPTION_BYTES * 3 // 4  # Base64 adds a third.
    inherited = dict(config)
    variables = {}
    # Dask reads a variable's name in lower case, and takes __ for a dot.
    for key in sorted(
        (key for key in config if re.fullmatch(r"(?!.*__)[a-z0-9_.-]+", key)), key=lambda key: -sizes[key]
    ):
        if excess <= 0:
            break
        variables["DASK_" + key.upper().replace(".", "__")] = repr(inherited.pop(key))
        excess -= sizes[key]
    if excess > 0:
        cause = f"Dask config whose keys have capitals is over {limits.MOST_OPTION_BYTES * 3 // 4:,} bytes"
        raise UsageError(cause, "put it in a file under ~/.config/dask")
    return variables | {_INHERITED: base64.urlsafe_b64encode(json.dumps(inherited).encode()).decode()}


def for_client(scheduler: str, link: str, name: str) -> dict[str, str]:
    """Return this process's environment, changed so that a bare `Client()` finds that cluster."""
    config = {"scheduler-address": scheduler, "client-name": name} | _link_config(link)
    return _with_config(os.environ, config) | {"DASK_SCHEDULER_ADDRESS": scheduler}


def _link_config(link: str) -> dict[str, str]:
    return {"distributed.dashboard.link": link.replace("{", "{{").replace("}", "}}")}


def for_command(role: Role, run: RunDirectory, request: Request, scheduler: str, link: str) -> dict[str, str]:
    role = replace(role, config=role.config | _link_config(link))  # The link already follows the user's template.
    environ = for_role(role, run, request, {"scheduler-address": scheduler})
    if request.shell_variables:
        environ = task.as_in_shell(environ, request.shell_variables) | {"SLURM_OVERLAP": "1"} | role.env
    return environ | {"DASK_SCHEDULER_ADDRESS": scheduler}
