"""Write the lines that say that a cluster is ready, and how to reach it."""

import getpass
import os
import shlex

from daskslurm import text
from daskslurm.report import dashboard
from daskslurm.rundir import paths
from daskslurm.rundir.records import Progress, Ready


def ready_lines(ready: Ready, progress: Progress, job: str, serving: bool) -> list[str]:
    size = f"{text.count(progress.workers, 'worker')} on {text.count(progress.nodes, 'node')}"
    stop = [f"  stop       daskslurm down {job}"] if serving else []
    return [
        f"ready in {text.duration(ready.seconds)}: {size}, {ready.transport}",
        *directions(ready, job, token=False, template=ready.link_template),
        *stop,
    ]


def directions(ready: Ready, job: str, token: bool, template: str) -> list[str]:
    """Return the lines on how to connect. Others can often read a job log, so only `status` shows the token."""
    needs = []
    if "+daskslurm" in ready.address:
        needs.append("daskslurm installed")
        if os.environ.get(paths.HOME_VARIABLE) and str(paths.home()) != os.path.expanduser("~/.daskslurm"):
            needs.append(f"{paths.HOME_VARIABLE}={shlex.quote(str(paths.home()))}")
    host, port = ready.host, ready.dashboard_port
    where = f"  (`daskslurm status {job}` adds its token)" if ready.token and not token else ""
    remark = f"  # needs {' and '.join(needs)}" if needs else ""
    link = dashboard.link_for_owner if token else dashboard.link
    shown = link(ready, template)
    direct = link(ready, "")
    lines = [f"  connect    Client(scheduler_file={ready.scheduler_file!r}){remark}", f"  dashboard  {shown}{where}"]
    if shown != direct:
        lines.append(f"  direct     {direct}")
    elif problem := dashboard.problem(ready, template):
        lines.append(f"  note       {problem}")
    elif dashboard.is_proxied_to_localhost(template):
        lines.append("  note       for a link through your proxy, use the dashboard_link of a Cluster or of connect()")
    if not host.startswith("127."):
        lines.append(f"  tunnel     ssh -N -L {port}:{host}:{port} {_account()}{ready.login or 'LOGIN_NODE'}")
    return lines


def _account() -> str:
    try:
        return f"{getpass.getuser()}@"
    except (KeyError, OSError):  # A container may have no name for the user.
        return ""
