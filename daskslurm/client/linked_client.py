"""A client whose dashboard link lets its owner in, and whose start has a deadline."""

import asyncio
import socket
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from distributed import Client

from daskslurm import compat
from daskslurm.client.display import with_link
from daskslurm.compat import Feature


class LinkedClient(Client):
    def __init__(self, address: str, link: Callable[[], str], timeout: float, hold: socket.socket | None) -> None:
        """`hold` is the connection that keeps the cluster up, and is closed with this client."""
        self._end_hold = weakref.finalize(self, hold.close) if hold else lambda: None
        if warning := compat.warning(Feature.CLIENT_TIMEOUT, "connecting through a dead tunnel may hang"):
            warnings.warn(warning, stacklevel=3)
        self._link = link
        self._start_timeout = timeout
        super().__init__(address, timeout=timeout)

    async def _start(self, *args: Any, **kwargs: Any) -> Any:
        # Dask's own time-out ends once a port accepts, as a tunnel does even when its far end is silent.
        return await asyncio.wait_for(super()._start(*args, **kwargs), self._start_timeout + 1)

    def close(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().close(*args, **kwargs)
        finally:
            self._end_hold()

    @property
    def dashboard_link(self) -> str:
        return self._link()

    def _repr_html_(self) -> str:
        return with_link(super()._repr_html_(), self.dashboard_link)
