"""A client whose dashboard link holds the token."""

from distributed import Client


class LinkedClient(Client):
    link = ""

    @property
    def dashboard_link(self) -> str:
        return self.link
