"""The dashboard link of a client or a `Cluster`."""

import sys
import warnings
from dataclasses import replace

from daskslurm.client import relay
from daskslurm.report.dashboard import filled, link, problem, template
from daskslurm.rundir.records import Ready


def link_from_here(ready: Ready) -> str:
    """Return a link with no token, for a process that stays and so can open a port on localhost."""
    chosen = template() or ready.link_template or side_bar_template()
    if trouble := problem(ready, chosen):
        warnings.warn(f"{trouble}, so the link does not follow it", stacklevel=3)
        chosen = ""
    if ready.token:  # The scheduler's own port would refuse the link, so it goes through ours wherever it can.
        chosen = (
            chosen.replace("proxy/{host}:{port}", "proxy/{port}") or f"http://localhost:{{port}}{ready.dashboard_path}"
        )
    if "{port" in chosen and "{host" not in chosen:
        return filled(chosen, replace(ready, dashboard_port=relay.local_port(ready), dashboard_tls=False))
    return link(ready, chosen)


def side_bar_template() -> str:
    """Return the proxy's template in Jupyter's server, where dask-labextension makes its clusters."""
    module = sys.modules.get("jupyter_server.serverapp")
    if "dask_labextension" in sys.modules and module and module.ServerApp.initialized():
        return f"{module.ServerApp.instance().base_url}proxy/{{port}}/status"
    return ""
