"""Authenticated links to the head."""

import asyncio
import errno
import time
from collections.abc import Awaitable, Callable, Sequence

from daskslurm.auth import handshake
from daskslurm.auth.pending import PendingHandshakes
from daskslurm.protocol.link import LONGEST_LINE, Link

# An address that drops packets must not hold up the next one.
_HEAD_START = 0.25
_AT_ONCE = 0.25
_BACKLOG = 4096


def _writing(writer: asyncio.StreamWriter) -> handshake.Write:
    async def write(data: bytes) -> None:
        writer.write(data)

    return write


async def listen(host: str, key: bytes, welcome: Callable[[Link], Awaitable[None]]) -> asyncio.Server:
    handshakes = PendingHandshakes()

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        address = "{}:{}".format(*writer.get_extra_info("sockname"))
        exchange = handshake.answer(reader.readexactly, _writing(writer), key, address)
        try:
            if await handshakes.run(exchange, writer.close, str(writer.get_extra_info("peername"))):
                await welcome(Link(reader, writer))
        except asyncio.CancelledError:  # asyncio prints a traceback for a handler that is cancelled at exit
            writer.close()

    return await asyncio.start_server(accept, host, 0, backlog=_BACKLOG, limit=LONGEST_LINE)


async def _connect(host: str, port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Connect, and try again while the host is silent. The caller sets the time-out.

    Linux reports no route when a host has not answered ARP for 3 s. A firewall can give the same error, but at once.
    """
    while True:
        began = time.monotonic()
        try:
            return await asyncio.open_connection(host, port, limit=LONGEST_LINE)
        except OSError as error:
            if error.errno != errno.EHOSTUNREACH or time.monotonic() < began + _AT_ONCE:
                raise


async def _dial(host: str, port: int, key: bytes, delay: float) -> Link:
    await asyncio.sleep(delay)
    reader, writer = await _connect(host, port)
    try:
        await handshake.call(reader.readexactly, _writing(writer), key, f"{host}:{port}")
    except BaseException:
        writer.close()
        raise
    return Link(reader, writer)


async def dial(hosts: Sequence[str], port: int, key: bytes, timeout: float) -> Link:
    """Link to the first of `hosts` that proves itself, or raise ConnectionError with the reason."""
    attempts = [asyncio.create_task(_dial(host, port, key, index * _HEAD_START)) for index, host in enumerate(hosts)]
    reason, link = "no route", None
    try:
        for attempt in asyncio.as_completed(attempts, timeout=timeout):
            try:
                link = await attempt
                return link
            except TimeoutError:
                reason = "no answer"
            except (OSError, EOFError, handshake.AuthenticationError) as error:
                reason = (
                    str(error) if isinstance(error, handshake.AuthenticationError) else "connection refused or broken"
                )
        raise ConnectionError(reason)
    finally:
        for task in attempts:
            task.cancel()
        for other in await asyncio.gather(*attempts, return_exceptions=True):
            if isinstance(other, Link) and other is not link:
                other.close()


async def is_refused(host: str, port: int, timeout: float) -> bool:
    """Return whether the host answers that nothing listens there. An outage gives no answer, or another error."""
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(host, port), timeout)
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    writer.close()
    return False
