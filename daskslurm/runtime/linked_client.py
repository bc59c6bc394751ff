"""A client whose dashboard link holds the token, and whose start has a deadline."""

import asyncio
import html
import re
import warnings
from collections.abc import Callable
from typing import Any

from distributed import Client

from daskslurm.runtime import private_names
from daskslurm.runtime.private_names import Use


def with_link(page: str, link: str) -> str:
    """Dask's summary of a scheduler makes a link of its own, which has no token. Our workers have no pages."""
    page = re.sub(r'<strong>Dashboard: </strong> <a href="None".*?</a>', "", page)
    shown = re.sub(r"[/?&]token=[\w-]+", "", link)  # or it would be in every screenshot
    anchor = f'<a href="{html.escape(link)}" target="_blank" style="overflow-wrap: anywhere;">{html.escape(shown)}</a>'
    return re.sub(r"(?<=<strong>Dashboard:</strong> )<a .*?</a>", lambda _: anchor, page)


class LinkedClient(Client):
    def __init__(self, address: str, link: Callable[[], str], timeout: float) -> None:
        if warning := private_names.warning(Use.CLIENT_DEADLINE, "connecting through a dead tunnel may hang"):
            warnings.warn(warning, stacklevel=3)
        self._link = link
        self._deadline = timeout
        super().__init__(address, timeout=timeout)

    async def _start(self, *args: Any, **kwargs: Any) -> Any:
        # Dask's own time-out ends once a port accepts, as a tunnel does even when its far end is silent.
        return await asyncio.wait_for(super()._start(*args, **kwargs), self._deadline + 1)

    @property
    def dashboard_link(self) -> str:
        return self._link()

    def _repr_html_(self) -> str:
        return with_link(super()._repr_html_(), self.dashboard_link)
