"""A port on localhost that leads to a dashboard. It serves only this account, and adds the token to each request.

So a link to it holds no secret, and may be printed, saved in a notebook or logged by a proxy.
"""

import asyncio
import functools
import socket
import ssl
import threading
from contextlib import suppress
from http import HTTPStatus
from urllib.parse import urlsplit

from tornado import httputil

from daskslurm.auth import loopback
from daskslurm.client import watch
from daskslurm.errors import DaskSlurmError
from daskslurm.rundir.records import Ready

_MOST_CONNECTIONS = 100  # so that callers cannot use up the notebook's files
_PORTS_TO_TRY = 10
_TIMEOUT = 10.0
_LOCALHOST = ("localhost", "127.0.0.1", "::1")
_OF_JUPYTER = ("Cookie", "Referer", "X-Xsrftoken")  # These may hold its secrets, and would cross the network.


@functools.cache
def local_port(ready: Ready) -> int:
    """Open the port until this process ends, so that no other account can take over a link to it."""
    for port in (ready.dashboard_port, *[0] * _PORTS_TO_TRY):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)) as listener:
            relay = _Relay(ready, listener.getsockname()[1])
            asyncio.run_coroutine_threadsafe(relay.serve(listener.dup()), _loop())
            return relay.port
    raise DaskSlurmError("no port on localhost can be opened for the dashboard", "use the link of `daskslurm status`")


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="daskslurm-dashboard", daemon=True).start()
    return loop


class _Relay:
    def __init__(self, ready: Ready, port: int) -> None:
        self.port = port
        self._ready = ready
        self._ipv6 = loopback.reserve_ipv6(port)
        self._free_slots = asyncio.Semaphore(_MOST_CONNECTIONS)
        # The certificate is the user's own choice, and rarely names the node's address.
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._tls.check_hostname, self._tls.verify_mode = False, ssl.CERT_NONE

    async def serve(self, listener: socket.socket) -> None:
        await asyncio.start_server(self._accept, sock=listener)  # The loop keeps it.

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError, ValueError, asyncio.LimitOverrunError, httputil.HTTPInputError):
            connection = writer.get_extra_info("socket")
            if not loopback.is_own_caller(connection.getpeername(), connection.getsockname()):
                _refuse(writer, "This port serves only the account that opened it.")
            elif self._free_slots.locked():
                _refuse(writer, "Too many pages are open.", HTTPStatus.SERVICE_UNAVAILABLE)
            else:
                async with self._free_slots:
                    await self._pass_on(reader, writer)
        writer.close()

    async def _pass_on(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Pass on one request, or one websocket."""
        head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), _TIMEOUT)
        request_line, _, fields = head.decode("latin-1").partition("\r\n")
        headers, ready = httputil.HTTPHeaders.parse(fields), self._ready
        if self._has_another_sites_name(headers) or _is_from_another_site(headers):
            _refuse(writer, "This port serves no other site's pages.")
            return
        if not watch.is_connected(ready.address):  # Another account may have the dashboard's port by now.
            _refuse(writer, "The cluster has ended, or this process is no longer connected to it.")
            return
        kept = [(name, value) for name, value in headers.get_all() if name not in (*_OF_JUPYTER, "Authorization")]
        if "Upgrade" not in headers:
            kept = [*(pair for pair in kept if pair[0] != "Connection"), ("Connection", "close")]
        lines = [request_line, f"Authorization: Bearer {ready.token}", *map(": ".join, kept), "", ""]
        try:
            opening = asyncio.open_connection(
                ready.host, ready.dashboard_port, ssl=self._tls if ready.dashboard_tls else None
            )
            far_reader, far_writer = await asyncio.wait_for(opening, _TIMEOUT)
        except OSError:
            _refuse(writer, "The dashboard cannot be reached from this host.", HTTPStatus.BAD_GATEWAY)
            return
        far_writer.write("\r\n".join(lines).encode("latin-1"))
        await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))

    def _has_another_sites_name(self, headers: httputil.HTTPHeaders) -> bool:
        """Return whether a site has pointed its own name at 127.0.0.1. A proxy's name comes with the proxy's port."""
        host = urlsplit(f"//{headers.get('Host', '')}")
        return host.port == self.port and host.hostname not in _LOCALHOST


def _is_from_another_site(headers: httputil.HTTPHeaders) -> bool:
    """Return whether another site's page sent the request, as the owner's browser lets it."""
    if headers.get("Sec-Fetch-Site") == "cross-site" and headers.get("Sec-Fetch-Mode") != "navigate":
        return True
    origin = urlsplit(headers.get("Origin", ""))
    own_names = {headers.get("Host", ""), *headers.get("X-Forwarded-Host", "").replace(",", " ").split()}
    return "Origin" in headers and not own_names & {origin.netloc, origin.hostname}  # A proxy may drop the port.


def _refuse(writer: asyncio.StreamWriter, why: str, status: HTTPStatus = HTTPStatus.FORBIDDEN) -> None:
    page = f"{why} `daskslurm status` lists your clusters, and `daskslurm status JOB` prints a link to one.\n"
    fields = f"Content-Type: text/plain\r\nContent-Length: {len(page)}\r\nConnection: close"
    writer.write(f"HTTP/1.1 {status.value} {status.phrase}\r\n{fields}\r\n\r\n{page}".encode())


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while chunk := await reader.read(2**16):
            writer.write(chunk)
            await writer.drain()
    writer.close()
