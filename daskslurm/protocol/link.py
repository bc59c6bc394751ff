"""One connection that carries messages."""

import asyncio
import socket
import struct
from collections.abc import AsyncIterator
from contextlib import suppress

from daskslurm.protocol.message import Message, decode, encode

LONGEST_LINE = 2**26


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.broke = False  # It stays False if the other end closes the link, or dies.
        self.peer: tuple[str, int] | None = writer.get_extra_info("peername")
        self._reader = reader
        self._writer = writer
        self._closed_for_writing = False

    @classmethod
    async def over(cls, connection: socket.socket) -> "Link":
        return cls(*await asyncio.open_connection(sock=connection, limit=LONGEST_LINE))

    def send(self, message: Message) -> None:
        self.write(encode(message))

    def write(self, encoded: bytes) -> None:
        if not self._writer.is_closing() and not self._closed_for_writing:
            self._writer.write(encoded)

    async def receive_numbered(self) -> tuple[int, Message] | None:
        """Return the next message with its number, or None once the connection has ended."""
        while True:
            try:
                line = await self._reader.readline()
            except (OSError, ValueError):  # ValueError is for a line that is too long.
                line, self.broke = b"", True
            if not line:
                self.close()
                return None
            if not line.isspace() and (numbered := decode(line)):
                return numbered

    async def receive(self) -> Message | None:
        numbered = await self.receive_numbered()
        return numbered[1] if numbered else None

    async def __aiter__(self) -> AsyncIterator[Message]:
        while (message := await self.receive()) is not None:
            yield message

    def duplicate_socket(self) -> socket.socket:
        """Return a socket that keeps the connection open after this link and its event loop have closed."""
        duplicate: socket.socket = self._writer.get_extra_info("socket").dup()
        return duplicate

    def enable_keepalive(self) -> None:
        """Have the kernel end the connection after some ten minutes without an answer."""
        connection = self._writer.get_extra_info("socket")
        with suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)

    def close_for_writing(self) -> None:
        self._closed_for_writing = True
        with suppress(OSError):
            self._writer.write_eof()

    def reset(self) -> None:
        """Give the connection up in a way that the other end does not take for our death."""
        self.broke = True
        with suppress(OSError):
            self._writer.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
            )
        self._writer.transport.abort()

    def close(self) -> None:
        self._writer.close()

    async def flush_and_close(self, timeout: float = 2.0) -> None:
        self.close()
        try:
            await asyncio.wait_for(self._writer.wait_closed(), timeout)
        except OSError:
            self._writer.transport.abort()
