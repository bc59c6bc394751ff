"""Messages between our own processes: a JSON object on each line of a stream."""

import asyncio
import json
import socket
from collections.abc import AsyncIterator
from typing import Any

from daskslurm import codec

Message = dict[str, Any]
LONGEST_LINE = 2**26
BEATS = 6


def encode(kind: str, **fields: object) -> bytes:
    # The line break in front ends whatever a killed writer left unfinished.
    return f"\n{codec.dumps({'kind': kind, **fields})}\n".encode()


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._missed = 0
        self._beating: asyncio.Task[None] | None = None
        self.fell_silent = False

    @classmethod
    async def over(cls, connection: socket.socket) -> "Link":
        return cls(*await asyncio.open_connection(sock=connection, limit=LONGEST_LINE))

    def send(self, kind: str, **fields: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(encode(kind, **fields))

    async def receive(self) -> Message | None:
        """None once the other end is gone."""
        while True:
            try:
                line = await self._reader.readline()
            except (OSError, ValueError):  # the second for a line that is too long
                line = b""
            if not line:
                self.close()
                return None
            self._missed = 0
            try:
                message: Message = json.loads(line)
            except ValueError:
                continue
            if message["kind"] != "beat":
                return message

    async def __aiter__(self) -> AsyncIterator[Message]:
        while (message := await self.receive()) is not None:
            yield message

    @property
    def fading(self) -> bool:
        """Half of the way to falling silent, or further."""
        return self._missed > BEATS // 2

    def keep_alive(self, timeout: float, expect_beats: bool = True) -> None:
        self._beating = asyncio.create_task(self._beat(timeout / BEATS, expect_beats))

    async def _beat(self, interval: float, expect_beats: bool) -> None:
        # Beats are counted and not timed, so a job that Slurm suspends and resumes loses no node.
        while self._missed <= BEATS:
            self.send("beat")
            self._missed += expect_beats
            if self._missed <= BEATS:
                await asyncio.sleep(interval)
        self.fell_silent = True
        self._writer.transport.abort()

    def close(self) -> None:
        if self._beating:
            self._beating.cancel()
        self._writer.close()

    async def flush_and_close(self, deadline: float = 2.0) -> None:
        self.close()
        try:
            await asyncio.wait_for(self._writer.wait_closed(), deadline)
        except OSError:
            self._writer.transport.abort()
