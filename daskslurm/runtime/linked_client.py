"""A client whose dashboard link holds the token."""

from distributed import Client


class LinkedClient(Client):
    def __init__(self, address: str, link: str, timeout: float) -> None:
        self._link = link
        super().__init__(address, timeout=timeout)

    @property
    def dashboard_link(self) -> str:
        return self._link
