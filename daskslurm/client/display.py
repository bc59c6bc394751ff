"""The text and HTML that show a cluster, its scheduler or its client."""

import html
import re
from collections.abc import Callable, Mapping
from typing import Any

from distributed.core import Status
from distributed.objects import SchedulerInfo

from daskslurm import text

_CELL = '<td style="text-align: left; overflow-wrap: anywhere;"><strong>{}:</strong> {}</td>'


def size(status: Status, info: Mapping[str, Any] | None) -> str:
    """Say how many workers and nodes a cluster has, or why that is not known. `info` is the scheduler's answer."""
    if status is not Status.running:
        return "closed" if status is Status.closing else status.name
    if not info:
        return "its scheduler does not answer"
    workers = info["workers"].values()
    return f"{text.count(len(workers), 'worker')} on {text.count(len({one['host'] for one in workers}), 'node')}"


def table_row(values: Mapping[str, str]) -> str:
    """Return a row for the table that Dask shows for a cluster."""
    cells = "".join(_CELL.format(name, html.escape(value)) for name, value in values.items())
    return f"<tr>{cells}</tr>"


def with_link(page: str, link: str) -> str:
    """Put `link` in Dask's HTML in place of its own, which would be refused. Drop the links to workers' pages."""
    page = re.sub(r'<strong>Dashboard: </strong> <a href="None".*?</a>', "", page)
    anchor = f'<a href="{html.escape(link)}" target="_blank" style="overflow-wrap: anywhere;">{html.escape(link)}</a>'
    return re.sub(r"(?<=<strong>Dashboard:</strong> )<a .*?</a>", lambda _: anchor, page)


class LinkedInfo(SchedulerInfo):
    """The scheduler's description of itself, shown with a dashboard link that lets its owner in."""

    link: Callable[[], str]

    def _repr_html_(self) -> str:
        return with_link(super()._repr_html_(), self.link())
