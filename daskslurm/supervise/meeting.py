"""The head's side of the agents' links: who is here, and who has answered what."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Protocol

from daskslurm.link import Link, Message


class Chair(Protocol):
    def heard(self, node: str, message: Message) -> None: ...

    def lost(self, node: str, silent: bool, on_fast_network: bool) -> None: ...


class Meeting:
    def __init__(
        self,
        run: str,
        nodes: Iterable[str],
        patience: float,
        chair: Chair,
        visit: Callable[[Link, Message], Awaitable[None]],
    ) -> None:
        self.expected = set(nodes)
        self.links: dict[str, Link] = {}
        self.replies: dict[str, dict[str, Message]] = defaultdict(dict)
        self._pulses: dict[str, Link] = {}
        self._run = run
        self._patience = patience
        self._chair = chair
        self._visit = visit
        self._changed = asyncio.Event()
        self._parting: dict[str, object] | None = None

    async def welcome(self, link: Link) -> None:
        hello = await link.receive()
        # A stale contact record may lead to another of the owner's runs, on a port that was used again.
        if not hello or hello.get("run") != self._run:
            link.close()
        elif hello["kind"] == "agent":
            await self._attend(hello["node"], link)
        elif hello["kind"] == "pulse":
            await self._feel(hello["node"], link)
        else:
            await self._visit(link, hello)

    async def _attend(self, node: str, link: Link) -> None:
        if self._parting or node not in self.expected or node in self.links:
            link.send("stop", **self._parting or {"why": "the cluster has gone on without this node"})
            await link.flush_and_close()
            return
        self.links[node] = link
        link.keep_alive(self._patience)
        async for message in link:
            if node in self.expected:
                self.replies[message["kind"]][node] = message
                self._chair.heard(node, message)
                self._changed.set()
        del self.links[node]
        self._changed.set()
        if node in self.expected and node not in self.replies["stopped"]:
            self._chair.lost(node, link.fell_silent, on_fast_network=False)

    async def _feel(self, node: str, link: Link) -> None:
        """A second link, over the workers' network, which can fail while the first still works."""
        self._pulses[node] = link
        link.keep_alive(self._patience)
        await link.receive()
        if link.fell_silent and node in self.expected:
            self._chair.lost(node, silent=True, on_fast_network=True)

    def tell(self, node: str, kind: str, /, **fields: object) -> None:
        if link := self.links.get(node):
            link.send(kind, **fields)

    def tell_all(self, kind: str, **fields: object) -> None:
        for node in self.expected:
            self.tell(node, kind, **fields)

    def fading(self, node: str) -> bool:
        return any(links[node].fading for links in (self.links, self._pulses) if node in links)

    def missing(self, kind: str) -> set[str]:
        return self.expected - self.replies[kind].keys()

    async def until(self, done: Callable[[], object]) -> None:
        """Callers bring the deadline."""
        while not done():
            self._changed.clear()
            await self._changed.wait()

    async def from_all(self, kind: str) -> dict[str, Message]:
        await self.until(lambda: len(self.replies[kind]) == len(self.expected))
        return self.replies[kind]

    async def from_one(self, node: str, kind: str) -> Message:
        await self.until(lambda: node in self.replies[kind])
        return self.replies[kind][node]

    def drop(self, node: str, why: str) -> None:
        self.tell(node, "stop", why=why)
        self.expected.discard(node)
        for answers in self.replies.values():
            answers.pop(node, None)
        self._changed.set()

    async def until_cleaned_up(self, deadline: float) -> None:
        """An agent that has stopped closes its link once its spill directory is gone."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self.until(lambda: self.links.keys().isdisjoint(self.replies["stopped"])), deadline)

    async def adjourn(self, why: str, failed: Iterable[str], deadline: float) -> None:
        """Tell every node to stop, and wait for its last message. Those that `failed` need not be told why."""
        self._parting, quiet = {"why": why}, set(failed)
        for node in self.expected:
            self.tell(node, "stop", why="" if node in quiet else why)
        stopped = self.replies["stopped"]
        waited = [node for node in self.links if node in self.expected]

        def all_stopped() -> bool:
            while waited and (waited[-1] in stopped or waited[-1] not in self.links):
                waited.pop()
            return not waited

        try:
            await asyncio.wait_for(self.until(all_stopped), deadline)
        except TimeoutError:
            return
