"""tcp+daskslurm:// is Dask's TCP with our handshake."""

import os
from typing import Any

from distributed.comm import tcp
from distributed.comm.core import CommClosedError
from tornado import gen
from tornado.iostream import IOStream, StreamClosedError

from daskslurm import compat
from daskslurm.auth import handshake
from daskslurm.auth.pending import PendingHandshakes
from daskslurm.comm import authentication
from daskslurm.comm.bulk import BulkTransfers
from daskslurm.compat import Feature
from daskslurm.rundir import paths

PREFIX = "tcp+daskslurm://"
_CLIENTS_STREAM = "Client->Scheduler"  # Dask gives a client's stream this name.


def _watch_for_client(address: str) -> None:
    """Have a bare `Client` told of its cluster's end. A job's own processes end with it."""
    if paths.RUN_VARIABLE not in os.environ:
        from daskslurm.client.watch import watch

        watch(address)


def _move_frames_in_threads(stream: IOStream) -> None:
    if not compat.missing(Feature.BULK_TRANSFERS):  # Otherwise the scheduler warns.
        BulkTransfers(stream)


class TCP(tcp.TCP):
    """Authenticates on first use. In `connect`, the handshake would come under Dask's short time-out."""

    listener: str | None = None  # It is None once the handshake is done.
    _dialled = False

    async def _authenticate(self) -> None:
        assert self.stream is not None and self.listener is not None
        try:
            await authentication.call(self.stream.read_bytes, self.stream.write, self.listener)
        except BaseException as error:
            self.abort()
            if isinstance(error, StreamClosedError | TimeoutError):
                raise CommClosedError(f"{self.listener} did not finish daskslurm's handshake") from None
            raise
        self.listener = None

    async def write(self, msg: Any, serializers: Any = None, on_error: str = "message") -> Any:
        if self.listener and self.stream:
            await self._authenticate()
            self._dialled = True
        if self._dialled and self.name == _CLIENTS_STREAM:
            self._dialled = False
            _watch_for_client(self.peer_address)
        return await super().write(msg, serializers, on_error)

    async def read(self, deserializers: Any = None) -> Any:
        if self.listener and self.stream:
            await self._authenticate()
        return await super().read(deserializers)

    @gen.coroutine
    def close(self) -> Any:  # type: ignore[override]
        try:
            yield super().close()
        except AttributeError as error:
            # The peer may read the last frame and close before Dask has seen it sent. Dask then finds no socket.
            if error.name != "shutdown":
                raise


class Connector(tcp.TCPConnector):
    prefix = PREFIX
    comm_class = TCP

    async def connect(self, address: str, deserialize: bool = True, **connection_args: Any) -> TCP:
        authentication.owner_key()
        comm: TCP = await super().connect(address, deserialize, **connection_args)
        assert comm.stream is not None
        _move_frames_in_threads(comm.stream)
        comm.listener = authentication.tunnels.get(address) or "{}:{}".format(*comm.stream.socket.getpeername())
        return comm


class Listener(tcp.TCPListener):
    prefix = PREFIX
    comm_class = TCP

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._key = authentication.owner_key()
        self._handshakes = PendingHandshakes()

    async def _prepare_stream(self, stream: IOStream, address: str) -> IOStream | None:
        own = "{}:{}".format(*stream.socket.getsockname())
        exchange = handshake.answer(stream.read_bytes, stream.write, self._key, own, authentication.HANDSHAKE_TIMEOUT)
        if not await self._handshakes.run(exchange, stream.close, address):
            return None
        _move_frames_in_threads(stream)
        return stream


class Backend(tcp.TCPBackend):
    _connector_class = Connector
    _listener_class = Listener

    def __init__(self) -> None:
        compat.require(Feature.AUTHENTICATION)  # Otherwise a listener would let anybody in.
