"""The batch script that runs `up`."""

import os
import re
import sys
from collections.abc import Mapping, Sequence

from daskslurm.errors import UsageError
from daskslurm.rundir import paths
from daskslurm.settings import sbatch_forms
from daskslurm.settings.options import OPTIONS, Settings, flag
from daskslurm.slurm import batch, clusters, nodes

# These variables pick Python and set Dask up. A job that starts with a clean environment still gets them.
_CARRIED = re.compile(r"PATH|LD_LIBRARY_PATH|VIRTUAL_ENV|CONDA_PREFIX|(PYTHON|DASK_|UCX_)\w+", re.ASCII)
WORKER_NAME_VARIABLE, LOCAL_DIRECTORY_VARIABLE = "DASKSLURM_WORKER_NAME", "DASKSLURM_LOCAL_DIRECTORY"


def directives(settings: Settings) -> list[str]:
    values = {name: getattr(settings, name) for name, option in OPTIONS.items() if option.directive}
    asked = [flag(name) if value is True else f"{flag(name)}={value}" for name, value in values.items() if value]
    # Without these, a site's defaults may refuse the requeue, or wipe the first run's log.
    implied = ["--requeue", "--open-mode=append"] if settings.max_requeues else []
    if settings.requeue is False:
        implied.append("--no-requeue")
    if settings.min_nodes:
        implied.append("--no-kill")
    others = sbatch_forms.joined(settings.sbatch_arg)
    for argument in others:
        if not argument.startswith("-"):
            raise UsageError(f"the sbatch argument {argument!r} is no option", "write it as --sbatch-arg=--name=value")
    return [*asked, *implied, *others]


def write(
    settings: Settings, interpreter: str, arguments: Sequence[str], variables: Mapping[str, str], to_keep: bool = False
) -> str:
    """Return the script. With `to_keep`, it holds none of this shell's variables, which may be secrets."""
    home = {paths.HOME_VARIABLE: str(paths.home())} if paths.HOME_VARIABLE in os.environ else {}
    up = [batch.shell_word(word) for word in (interpreter, "-P", "-m", "daskslurm", "up", *arguments)]
    if settings.is_jobqueue:
        return _in_users_shell(settings, {**home, **variables}, up)
    chosen = any(word.startswith("--export") for word in settings.sbatch_arg)
    carried = [] if to_keep or chosen else _carried()
    if to_keep and not chosen and not os.environ.get("SBATCH_EXPORT", "ALL").startswith("ALL"):
        print("daskslurm: warning: jobs here start with a clean environment; use sbatch --export=ALL", file=sys.stderr)
    lines = [*carried, *_exports(home), *batch.checked(settings.setup), *_exports(variables)]
    return batch.script(directives(settings), lines, ["exec", *up])


def _in_users_shell(settings: Settings, variables: Mapping[str, str], up: Sequence[str]) -> str:
    """Return a script that any shell can run. As in dask-jobqueue, two settings may use the setup lines' variables."""
    assert settings.shebang
    words = [batch.shell_word(f"{name}={value}") for name, value in variables.items()]
    expanded = {WORKER_NAME_VARIABLE: settings.worker_name, LOCAL_DIRECTORY_VARIABLE: settings.local_directory}
    words += [batch.with_variables(f"{name}={value or ''}") for name, value in expanded.items()]
    has_trap = any("trap " in line for line in settings.setup)  # The shell must stay to run it.
    command = [*["exec"] * (not has_trap), "/usr/bin/env", *words, *up]
    return batch.script(directives(settings), settings.setup, command, settings.shebang)


def python(settings: Settings, environ: Mapping[str, str] = os.environ) -> str:
    """Return the Python for the job's script, which is this one unless the nodes cannot run it."""
    cluster = clusters.asked_for(directives(settings), environ)
    if "," in cluster or cluster == "all" or any(re.match("-p|--partition", word) for word in settings.sbatch_arg):
        return sys.executable
    theirs = nodes.foreign_architecture(settings.partition or environ.get("SBATCH_PARTITION"), cluster)
    if theirs and not settings.setup:
        cause = f"this Python is built for {os.uname().machine}, and the nodes are {theirs}"
        raise UsageError(cause, f"make an environment for {theirs}, and pass --setup 'source ENV/bin/activate'")
    return "python" if theirs else sys.executable


def _carried() -> list[str]:
    """Return lines that restore variables in a clean environment. A site's filter can set --export unseen."""
    exports = _exports({name: value for name, value in os.environ.items() if _CARRIED.fullmatch(name)})
    return ["if [[ ${SLURM_EXPORT_ENV-ALL} != ALL* ]]; then", *exports, "fi"] if exports else []


def _exports(variables: Mapping[str, str]) -> list[str]:
    return [f"export {name}={batch.shell_word(value)}" for name, value in variables.items()]
