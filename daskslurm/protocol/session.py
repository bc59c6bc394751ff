"""A link that outlives its connections: each message arrives once and in order, however often it is dialled again.

TCP alone does not do, since after an outage its back-off can keep a connection silent for as long again.
Only a connection that the other end closes, as the kernel does for a dead process, ends a session.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress

from daskslurm.process import uptime
from daskslurm.protocol.link import Link
from daskslurm.protocol.message import Heartbeat, Message, encode

HEARTBEATS_PER_TIMEOUT = 6  # in each --node-timeout
DIAL_TIMEOUT = 3.0
_CLOSE_TIMEOUT = 2.0


def longest_silence(node_timeout: float) -> float:
    """Return how long an outage of `node_timeout` can keep a link silent, between heartbeats and attempts to dial."""
    return node_timeout + node_timeout / HEARTBEATS_PER_TIMEOUT + DIAL_TIMEOUT


class Session:
    def __init__(self, link: Link, node_timeout: float, on_heartbeat: Callable[[], None] = lambda: None) -> None:
        self.interval = node_timeout / HEARTBEATS_PER_TIMEOUT
        self.ended = asyncio.Event()
        self._on_heartbeat = on_heartbeat
        self._link: Link | None = None
        self._reading: asyncio.Task[None] | None = None
        self._sent = self._received = 0
        self._unconfirmed: deque[tuple[int, bytes]] = deque()
        self._inbox: asyncio.Queue[Message | None] = asyncio.Queue()
        self._closing = False
        self._tasks = [asyncio.create_task(self._send_heartbeats())]
        self.attach(link)

    @property
    def silence(self) -> float:
        return uptime.now() - self._heard_at

    @property
    def broken(self) -> bool:
        """Whether its last connection was reset, as it also is when a process is killed with unread messages."""
        return self._link is None

    def attach(self, link: Link) -> None:
        """Go on over this connection."""
        if self.ended.is_set():
            link.close()
            return
        self._detach()
        self._link, self._heard_at, self.peer = link, uptime.now(), link.peer
        self._reading = asyncio.create_task(self._read(link))
        link.send(Heartbeat(self._received))
        for _, encoded in self._unconfirmed:
            link.write(encoded)
        if self._closing:
            link.close_for_writing()

    def _detach(self) -> None:
        if self._link and self._reading:
            self._reading.cancel()
            self._link.reset()
        self._link = None

    def send(self, message: Message) -> None:
        if self.ended.is_set():
            return
        self._sent += 1
        self._unconfirmed.append((self._sent, encoded := encode(message, self._sent)))
        if self._link:
            self._link.write(encoded)

    async def __aiter__(self) -> AsyncIterator[Message]:
        while (message := await self._inbox.get()) is not None:
            yield message

    async def _read(self, link: Link) -> None:
        while numbered := await link.receive_numbered():
            number, message = numbered
            self._heard_at = uptime.now()
            if isinstance(message, Heartbeat):
                while self._unconfirmed and self._unconfirmed[0][0] <= message.received:
                    self._unconfirmed.popleft()
                self._on_heartbeat()
            elif not 0 < number <= self._received:  # Only a numbered message can be a repeat.
                self._received = max(number, self._received)
                self._inbox.put_nowait(message)
        self._link = None
        if not link.broke:
            self.abandon()

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(self.interval)
            if self._link:
                self._link.send(Heartbeat(self._received))

    def keep_dialling(self, dial: Callable[[], Awaitable[Link]]) -> None:
        """Reconnect whenever the link is broken or silent. `dial` raises ConnectionError within `DIAL_TIMEOUT`."""

        async def keep() -> None:
            while True:
                await asyncio.sleep(min(self.interval / 2, 1))
                if not self._link or self.silence > 2 * self.interval:
                    with suppress(ConnectionError):
                        self.attach(await dial())

        self._tasks.append(asyncio.create_task(keep()))

    def abandon(self) -> None:
        self._detach()
        for task in self._tasks:
            task.cancel()
        self._inbox.put_nowait(None)
        self.ended.set()

    async def close(self) -> None:
        """Wait for the other end to close too, which shows that it has read everything."""
        self._closing = True
        if self._link:
            self._link.close_for_writing()
        with suppress(TimeoutError):
            await asyncio.wait_for(self.ended.wait(), _CLOSE_TIMEOUT)
        if link := self._link:  # The kernel goes on trying to deliver the rest.
            self._link = None
            link.close()
        self.abandon()
