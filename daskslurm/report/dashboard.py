"""Links to a cluster's dashboard. They follow Dask's `distributed.dashboard.link`, and carry the token."""

import os
import re
import sys
import warnings
from contextlib import suppress

from daskslurm.errors import UsageError
from daskslurm.rundir import paths
from daskslurm.rundir.records import Ready
from daskslurm.settings import sources
from daskslurm.settings.options import Settings

_KEY = "distributed.dashboard.link"
_DASKS_DEFAULT = "{scheme}://{host}:{port}/status"
_LISTENING = "0A"


def template(settings: Settings | None = None) -> str:
    """The one that this process or `settings` names, or nothing if that is Dask's default."""
    named = _configured() if not settings or _KEY not in settings.set else settings.set[_KEY]
    # A command is given its own cluster's link there, which says nothing of another cluster.
    of_a_command = paths.ENDING_VARIABLE in os.environ and "{port" not in str(named)
    return "" if not named or named == _DASKS_DEFAULT or of_a_command else str(named)


def _configured() -> object:
    if config := sys.modules.get("dask.config"):
        return config.get(_KEY, None)
    named = None
    with suppress(UsageError):  # a broken config file is reported by the verbs that start a cluster
        for source in (*sources.dask_files(os.environ), *sources.variables(os.environ)):
            named = source.dasks.get(_KEY, named)
    return named


def _filled(template: str, ready: Ready, port: int) -> str:
    scheme = "https" if ready.dashboard_tls else "http"
    return template.format(**{**os.environ, "scheme": scheme, "host": ready.host, "port": port})


def problem(ready: Ready, template: str) -> str:
    """Why `link` cannot follow the template, if it cannot."""
    try:
        _filled(template, ready, ready.dashboard_port)
    except KeyError as error:
        return f"{_KEY} needs the variable {error.args[0]}, which is not set here"
    except (ValueError, IndexError, AttributeError, TypeError) as error:
        return f"{_KEY} is malformed: {error}"
    return ""


def unheld(ready: Ready, template: str) -> str:
    """Why a process that opens no port must not follow the template: the token could go to another account's."""
    if "proxy/{port" not in template or _is_ours_on_localhost(ready.dashboard_port):
        return ""
    return f"{_KEY} needs a port on localhost; the dashboard_link of a Cluster or of connect() opens one"


def _is_ours_on_localhost(port: int) -> bool:
    with suppress(OSError), open("/proc/net/tcp") as table:
        wanted = {(f"{address}:{port:04X}", _LISTENING, str(os.geteuid())) for address in ("0100007F", "00000000")}
        return any((row[1], row[3], row[7]) in wanted for row in map(str.split, table))
    return False


def link_to_print(ready: Ready) -> str:
    """For a process that does not stay."""
    chosen = template() or ready.link_template
    return link(ready, "" if unheld(ready, chosen) else chosen)


def link_from_here(ready: Ready) -> str:
    """For a process that stays, and so can pass connections on."""
    from daskslurm.runtime import relay

    chosen = template() or ready.link_template or _of_side_bar()
    if trouble := problem(ready, chosen):
        warnings.warn(f"{trouble}, so the link goes straight to the scheduler", stacklevel=3)
    local = not trouble and "{port" in chosen and "{host" not in chosen  # as jupyter-server-proxy's /proxy/{port}/
    return link(ready, chosen, port=relay.local_port(ready.host, ready.dashboard_port) if local else 0)


def _of_side_bar() -> str:
    """dask-labextension makes clusters in Jupyter's server, and its panes reach them only through that one's proxy."""
    module = sys.modules.get("jupyter_server.serverapp")
    if "dask_labextension" in sys.modules and module and module.ServerApp.initialized():
        return f"{module.ServerApp.instance().base_url}proxy/{{port}}/status"
    return ""


def link(ready: Ready, template: str, token: bool = True, port: int = 0) -> str:
    """`port` stands in for the dashboard's own. With a `problem`, the link goes straight to the scheduler."""
    port = port or ready.dashboard_port
    direct = _filled("{scheme}://{host}:{port}", ready, ready.dashboard_port) + ready.dashboard_path
    url = direct if not template or problem(ready, template) else _filled(template, ready, port)
    if not (token and ready.token):
        return url
    if url == direct or not ready.takes_token_in_path:
        return f"{url}{'&' if '?' in url else '?'}token={ready.token}"
    # Behind a proxy the token is part of the path: dask-labextension drops a query as it makes its panes' links.
    path, mark, query = url.partition("?")
    base, _, page = path.rpartition("/")
    if re.search(rf"\b{port}\b", page) or base.endswith("/"):  # the template names no page
        base, page = path, ""
    return f"{base}/token={ready.token}/{page or 'status'}{mark}{query}"
