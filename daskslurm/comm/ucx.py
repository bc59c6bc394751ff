"""These backends make distributed-ucxx wait for a busy peer. ucx+daskslurm:// has our handshake, and ucx:// none."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import dask
from dask.utils import parse_timedelta
from distributed.comm import core, registry
from distributed.comm.core import CommClosedError
from distributed_ucxx import ucxx as stock

from daskslurm.auth import handshake
from daskslurm.comm import authentication, ucx_requests

PREFIX = "ucx+daskslurm://"
_SERIALIZERS = ("cuda", "dask", "pickle", "error")


class Comm(stock.UCXX):  # type: ignore[misc]
    """The reads and writes of this connection can be cancelled safely."""

    def __init__(self, ep: Any, local_addr: str, peer_addr: str, **kwargs: Any) -> None:
        # The parent insists on its own scheme.
        super().__init__(ep, *(address.replace(PREFIX, "ucx://") for address in (local_addr, peer_addr)), **kwargs)
        self._local_addr, self._peer_addr = local_addr, peer_addr
        self._has_cuda = ucx_requests.has_cuda()

    async def read_raw(self, size: int) -> bytes:
        buffer = bytearray(size)
        await self._transfer("recv", buffer)
        return bytes(buffer)

    async def write_raw(self, data: bytes) -> None:
        await self._transfer("send", bytearray(data))

    async def _transfer(self, direction: str, buffer: bytearray) -> None:
        try:
            await ucx_requests.finish(getattr(self.ep, direction)(buffer), self.abort, self.closed)
        except Exception as error:  # UCX has a class for each way to fail, an oversized message among them.
            raise CommClosedError(f"the handshake broke off: {error!r}") from None

    async def write(self, msg: Any, serializers: Collection[str] | None = None, on_error: str = "message") -> Any:
        if not self._has_cuda:  # UCX could not read device memory here, so GPU objects go through the host's.
            serializers = [name for name in serializers or _SERIALIZERS if name != "cuda"]
        return await ucx_requests.finish(super().write(msg, serializers, on_error), self.abort, self.closed)

    async def read(self, deserializers: Collection[str] | None = None) -> Any:
        return await ucx_requests.finish(super().read(deserializers), self.abort, self.closed)

    async def close(self) -> None:
        with suppress(CommClosedError):  # The endpoint has been aborted by then.
            await ucx_requests.finish(super().close(), self.abort, self.closed)


class PendingComm(core.Comm):
    """Stands for a connection that its listener has yet to answer.

    Over TCP the kernel answers for a busy process, and Dask then waits for it without a limit. Over UCX only the
    process itself can, and Dask would give up after its time-out for connecting.
    """

    def __init__(self, opening: asyncio.Task[Comm], peer_address: str, deserialize: bool) -> None:
        super().__init__(deserialize)
        self._opening = opening
        self._local_addr = ""
        self._peer_addr = peer_address

    @property
    def local_address(self) -> str:
        return self._local_addr

    @property
    def peer_address(self) -> str:
        return self._peer_addr

    @property
    def same_host(self) -> bool:
        return False

    @property
    def ep(self) -> Any:
        return self._opening.result().ep

    def _opened(self) -> Comm | None:
        opening = self._opening
        return opening.result() if opening.done() and not opening.cancelled() and not opening.exception() else None

    async def _comm(self) -> Comm:
        if not self._opening.done():
            await _wait_or_abort(self._opening)
        if self._opening.cancelled():
            raise CommClosedError("closed before the listener answered")
        comm = self._opening.result()
        comm.deserialize, comm.allow_offload = self.deserialize, self.allow_offload
        return comm

    async def read(self, deserializers: Any = None) -> Any:
        return await (await self._comm()).read(deserializers)

    async def write(self, msg: Any, serializers: Any = None, on_error: str = "message") -> Any:
        return await (await self._comm()).write(msg, serializers, on_error)

    async def close(self) -> None:
        if comm := self._opened():
            await comm.close()
        self.abort()

    def abort(self) -> None:
        self._opening.cancel()
        if comm := self._opened():
            comm.abort()

    def closed(self) -> bool:
        comm = self._opened()
        return bool(comm.closed()) if comm else self._opening.done()


async def _wait_or_abort(opening: asyncio.Task[Comm], timeout: float | None = None) -> None:
    try:
        await asyncio.wait([opening], timeout=timeout)
    except asyncio.CancelledError:
        if not opening.cancel() and not opening.cancelled() and not opening.exception():
            opening.result().abort()
        raise


class OpenConnector(stock.UCXXConnector):  # type: ignore[misc]
    comm_class = Comm

    async def connect(self, address: str, deserialize: bool = True, **connection_args: Any) -> core.Comm:
        ucx_requests.start_ucx()
        opening = ucx_requests.start(self._open(address, deserialize))
        # Dask cancels its first attempt after a fifth of this. A refusal comes sooner, and Dask tries that again.
        limit = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"), default="seconds")
        await _wait_or_abort(opening, limit / 6)
        return opening.result() if opening.done() else PendingComm(opening, self.prefix + address, deserialize)

    async def _open(self, address: str, deserialize: bool) -> Comm:
        # A connector holds one attempt's state, and Dask may begin the next before it ends.
        connector = stock.UCXXConnector()
        connector.prefix = self.prefix
        connector.comm_class = Comm
        try:
            comm: Comm = await connector.connect(address, deserialize)
        except TimeoutError:
            raise CommClosedError(f"{address} did not answer in {authentication.HANDSHAKE_TIMEOUT:g} s") from None
        except stock.ucxx.exceptions.UCXError as error:  # Dask knows only OSError for a failed connection.
            raise CommClosedError(f"cannot connect to {address}: {error!r}") from None
        return comm


class Connector(OpenConnector):
    prefix = PREFIX

    async def _open(self, address: str, deserialize: bool) -> Comm:
        authentication.owner_key()
        comm = await super()._open(address, deserialize)
        try:
            await authentication.call(comm.read_raw, comm.write_raw, address)
        except BaseException:
            comm.abort()
            raise
        return comm


class OpenListener(stock.UCXXListener):  # type: ignore[misc]
    comm_class = Comm

    async def start(self) -> None:
        ucx_requests.start_ucx()
        await super().start()


class Listener(OpenListener):
    prefix = PREFIX

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._key = authentication.owner_key()

    async def on_connection(self, comm: Comm, *args: Any, **kwargs: Any) -> None:
        own = self.contact_address.removeprefix(PREFIX)
        exchange = handshake.answer(comm.read_raw, comm.write_raw, self._key, own, authentication.HANDSHAKE_TIMEOUT)
        if not await ucx_requests.handshakes.run(exchange, comm.abort, "a UCX peer"):
            raise CommClosedError("refused")
        await super().on_connection(comm, *args, **kwargs)


class OpenBackend(stock.UCXXBackend):  # type: ignore[misc]
    def get_connector(self) -> OpenConnector:
        return OpenConnector()

    def get_listener(self, loc: str, handle_comm: Any, deserialize: bool, **connection_args: Any) -> OpenListener:
        return OpenListener(loc, handle_comm, deserialize, **connection_args)


class Backend(OpenBackend):
    def get_connector(self) -> Connector:
        return Connector()

    def get_listener(self, loc: str, handle_comm: Any, deserialize: bool, **connection_args: Any) -> Listener:
        return Listener(loc, handle_comm, deserialize, **connection_args)


def serve_open_scheme() -> None:
    """Take over ucx:// in this process. Its entry point is distributed-ucxx's, and the two work with each other."""
    registry.backends["ucx"] = OpenBackend()


def dask_setup(client: Any) -> None:
    """Take over ucx:// in the command's clients, which have this module as a preload."""
    serve_open_scheme()
