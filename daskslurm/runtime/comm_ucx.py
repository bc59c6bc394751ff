"""ucx+daskslurm://, distributed-ucxx behind the handshake."""

from typing import Any

from distributed.comm.core import CommClosedError
from distributed_ucxx import ucxx as stock

from daskslurm.auth import handshake
from daskslurm.auth.gate import Gate
from daskslurm.runtime import guard

PREFIX = "ucx+daskslurm://"


class Comm(stock.UCXX):  # type: ignore[misc]
    listener: str | None = None  # on the caller's side, until it has proved itself

    def __init__(self, ep: Any, local_addr: str, peer_addr: str, **kwargs: Any) -> None:
        # The parent insists on its own scheme.
        super().__init__(ep, *(address.replace(PREFIX, "ucx://") for address in (local_addr, peer_addr)), **kwargs)
        self._local_addr, self._peer_addr = local_addr, peer_addr

    async def read_raw(self, size: int) -> bytes:
        buffer = bytearray(size)
        await self._transfer("recv", buffer)
        return bytes(buffer)

    async def write_raw(self, data: bytes) -> None:
        await self._transfer("send", bytearray(data))

    async def _transfer(self, direction: str, buffer: bytearray) -> None:
        try:
            await getattr(self.ep, direction)(buffer)
        except Exception as error:  # UCX has a class for each way to fail, an oversized message among them
            raise CommClosedError(f"the handshake broke off: {error!r}") from None

    async def _prove(self) -> None:
        assert self.listener is not None
        try:
            await guard.call(self.read_raw, self.write_raw, self.listener)
        except BaseException:
            self.abort()
            raise
        self.listener = None

    async def write(self, *args: Any, **kwargs: Any) -> Any:
        if self.listener:
            await self._prove()
        return await super().write(*args, **kwargs)

    async def read(self, *args: Any, **kwargs: Any) -> Any:
        if self.listener:
            await self._prove()
        return await super().read(*args, **kwargs)


class Connector(stock.UCXXConnector):  # type: ignore[misc]
    prefix = PREFIX
    comm_class = Comm

    async def connect(self, address: str, deserialize: bool = True, **connection_args: Any) -> Comm:
        guard.owner_key()
        comm: Comm = await super().connect(address, deserialize, **connection_args)
        comm.listener = address
        return comm


class Listener(stock.UCXXListener):  # type: ignore[misc]
    prefix = PREFIX
    comm_class = Comm

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._key = guard.owner_key()
        self._gate = Gate()

    async def on_connection(self, comm: Comm, *args: Any, **kwargs: Any) -> None:
        own = self.contact_address.removeprefix(PREFIX)
        exchange = handshake.answer(comm.read_raw, comm.write_raw, self._key, own, guard.PATIENCE)
        if not await self._gate.admit(exchange, comm.abort, "a UCX peer"):
            raise CommClosedError("refused")
        await super().on_connection(comm, *args, **kwargs)


class Backend(stock.UCXXBackend):  # type: ignore[misc]
    def get_connector(self) -> Connector:
        return Connector()

    def get_listener(self, loc: str, handle_comm: Any, deserialize: bool, **connection_args: Any) -> Listener:
        return Listener(loc, handle_comm, deserialize, **connection_args)
