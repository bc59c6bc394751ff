"""Make links to a cluster's dashboard, following Dask's `distributed.dashboard.link`."""

import os
import re
import sys
from contextlib import suppress

from daskslurm.auth import loopback
from daskslurm.errors import UsageError
from daskslurm.rundir import paths
from daskslurm.rundir.records import Ready
from daskslurm.settings import sources
from daskslurm.settings.options import Settings

_KEY = "distributed.dashboard.link"
_DASKS_DEFAULT = "{scheme}://{host}:{port}/status"


def template(settings: Settings | None = None) -> str:
    """Return the template that this process or `settings` names, or nothing if that is Dask's default."""
    named = _configured() if not settings or _KEY not in settings.set else settings.set[_KEY]
    # A command is given its own cluster's link there, which says nothing of another cluster.
    of_a_command = paths.ENDING_VARIABLE in os.environ and "{port" not in str(named)
    return "" if not named or named == _DASKS_DEFAULT or of_a_command else str(named)


def _configured() -> object:
    if config := sys.modules.get("dask.config"):
        return config.get(_KEY, None)
    named = None
    with suppress(UsageError):  # The verbs that start a cluster report a broken config file.
        for source in (*sources.dask_files(os.environ), *sources.variables(os.environ)):
            named = source.dasks.get(_KEY, named)
    return named


def filled(template: str, ready: Ready) -> str:
    scheme = "https" if ready.dashboard_tls else "http"
    return template.format(**{**os.environ, "scheme": scheme, "host": ready.host, "port": ready.dashboard_port})


def problem(ready: Ready, template: str) -> str:
    """Return why a link cannot follow the template, if it cannot."""
    try:
        filled(template, ready)
    except KeyError as error:
        return f"{_KEY} needs the variable {error.args[0]}, which is not set here"
    except (ValueError, IndexError, AttributeError, TypeError) as error:
        return f"{_KEY} is malformed: {error}"
    return ""


def is_proxied_to_localhost(template: str) -> bool:
    """Return whether a server follows the link to a port on its own host, as jupyter-server-proxy's /proxy/{port}/."""
    return "{port" in template and "{host" not in template and not re.search(r"//(localhost|127\.)", template)


def link(ready: Ready, template: str = "") -> str:
    """Return a link with no token, for a log or a command.

    It never leads through a proxy's localhost. Another account could hold that port, and would get the proxy's cookies.
    """
    if template and not problem(ready, template) and not is_proxied_to_localhost(template):
        return filled(template, ready)
    return filled("{scheme}://{host}:{port}", ready) + ready.dashboard_path


def link_for_owner(ready: Ready, template: str) -> str:
    """Return a link that lets the owner in, for `status` alone."""
    url, port = link(ready, template), ready.dashboard_port
    if is_proxied_to_localhost(template) and not problem(ready, template) and loopback.is_own_listener(port):
        url = filled(template, ready)
        if not loopback.is_own_listener(port, ready.host):  # It is a client's port, which adds the token by itself.
            return url
    return f"{url}{'&' if '?' in url else '?'}token={ready.token}" if ready.token else url
