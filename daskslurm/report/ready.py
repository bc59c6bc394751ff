"""The lines that say a cluster is ready, and how to reach it."""

import getpass
import os
import shlex

from daskslurm import text
from daskslurm.report import dashboard
from daskslurm.rundir import paths
from daskslurm.rundir.records import Progress, Ready


def ready_lines(ready: Ready, progress: Progress, job: str, serving: bool, token: bool = False) -> list[str]:
    size = f"{text.count(progress.workers, 'worker')} on {text.count(progress.nodes, 'node')}"
    stop = [f"  stop       daskslurm down {job}"] if serving else []
    return [
        f"ready in {text.duration(ready.seconds)}: {size}, {ready.transport}",
        *directions(ready, job, token, ready.link_template),
        *stop,
    ]


def directions(ready: Ready, job: str, token: bool, template: str) -> list[str]:
    """A job log is often readable by others, so the token goes only to the owner's terminal."""
    needs = []
    if "+daskslurm" in ready.address:
        needs.append("daskslurm installed")
        if os.environ.get(paths.HOME_VARIABLE) and str(paths.home()) != os.path.expanduser("~/.daskslurm"):
            needs.append(f"{paths.HOME_VARIABLE}={shlex.quote(str(paths.home()))}")
    host, port = ready.host, ready.dashboard_port
    where = f"  (`daskslurm status {job}` adds its token)" if ready.token and not token else ""
    remark = f"  # needs {' and '.join(needs)}" if needs else ""
    problem = dashboard.problem(ready, template) or (token and dashboard.unheld(ready, template))
    lines = [
        f"  connect    Client(scheduler_file={ready.scheduler_file!r}){remark}",
        f"  dashboard  {dashboard.link(ready, '' if problem else template, token)}{where}",
    ]
    if problem:
        lines.append(f"  note       {problem}")
    elif template:
        lines.append(f"  direct     {dashboard.link(ready, '', token)}")
    if not host.startswith("127."):
        lines.append(f"  tunnel     ssh -N -L {port}:{host}:{port} {_account()}{ready.login or 'LOGIN_NODE'}")
    return lines


def _account() -> str:
    try:
        return f"{getpass.getuser()}@"
    except (KeyError, OSError):  # a container may know no name for the user
        return ""
