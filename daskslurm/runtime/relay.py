"""A port on localhost that leads to a dashboard, for proxies that reach no other host. The token still guards it."""

import asyncio
import functools
import socket
import threading
from contextlib import suppress

_MOST_CONNECTIONS = 100  # so that a stranger cannot use up the notebook's files
_CONNECT_DEADLINE = 10.0


@functools.cache
def local_port(host: str, port: int) -> int:
    """Open until this process ends. It is the same port if that is free, so that a link outlives a restart."""
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError:
        listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=asyncio.run, args=(_serve(listener, host, port),), daemon=True).start()
    return int(listener.getsockname()[1])


async def _serve(listener: socket.socket, host: str, port: int) -> None:
    room = asyncio.Semaphore(_MOST_CONNECTIONS)

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            if not room.locked():
                async with room:
                    far = await asyncio.wait_for(asyncio.open_connection(host, port), _CONNECT_DEADLINE)
                    await asyncio.gather(_copy(reader, far[1]), _copy(far[0], writer))
        writer.close()

    await (await asyncio.start_server(relay, sock=listener)).serve_forever()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while chunk := await reader.read(2**16):
            writer.write(chunk)
            await writer.drain()
    writer.close()
