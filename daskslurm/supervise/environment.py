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


def import_paths(request: Request) -> tuple[str, ...]:
    """Where the command finds its own modules: beside its script, and in the working directory."""
    scripts = [word for word in request.command if word.endswith(".py")]
    scripts += [word for word in request.command[:1] if "/" in word and "python" not in os.path.basename(word)]
    files = [os.path.realpath(os.path.join(request.directory, script)) for script in scripts]
    beside = [os.path.dirname(file) for file in files if os.path.isfile(file)]
    return tuple(dict.fromkeys([*beside[:1], request.directory]))
