"""The variables of a role's process."""

import base64
import json
import os
from collections.abc import Mapping
from typing import Any

from daskslurm.plan.model import Role
from daskslurm.rundir import paths
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import Request
from daskslurm.settings import kinds, sources

# How Dask hands config to a child process. Unlike DASK_A__B it keeps letter case and types.
_INHERITED = "DASK_INTERNAL_INHERIT_CONFIG"


def for_role(role: Role, run: RunDirectory, request: Request, defaults: Mapping[str, Any]) -> dict[str, str]:
    """`defaults` is Dask config that the role's own may replace."""
    environ = request.job_variables | dict(os.environ)
    earlier = json.loads(base64.urlsafe_b64decode(environ.get(_INHERITED, "e30=")))
    config = {**defaults, **role.config}
    # Dask lets its variables beat inherited config, and a flag must beat a variable.
    beaten = {sources.canonical(key) for key in config} | {"rmm.pool-size"}
    environ = {
        name: value
        for name, value in environ.items()
        if not (name.startswith("DASK_") and sources.variable_key(name) in beaten)
    }
    packed = base64.urlsafe_b64encode(json.dumps(kinds.flatten(earlier) | config).encode()).decode()
    ours = {_INHERITED: packed, paths.HOME_VARIABLE: str(paths.home()), paths.RUN_VARIABLE: str(run.path)}
    return environ | ours | role.env


def for_command(role: Role, run: RunDirectory, request: Request, scheduler: str = "", link: str = "") -> dict[str, str]:
    config = {"scheduler-address": scheduler, "distributed.dashboard.link": link.replace("{", "{{").replace("}", "}}")}
    return for_role(role, run, request, config) | {"DASK_SCHEDULER_ADDRESS": scheduler}
