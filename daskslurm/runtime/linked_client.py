"""A client whose dashboard link holds the token, and whose start has a deadline."""

import asyncio
import warnings
from typing import Any

from distributed import Client

from daskslurm.runtime import private_names
from daskslurm.runtime.private_names import Use


class LinkedClient(Client):
    def __init__(self, address: str, link: str, timeout: float) -> None:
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
        return self._link
