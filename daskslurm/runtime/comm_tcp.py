"""tcp+daskslurm://, Dask's TCP behind the handshake."""

import os
from typing import Any

from distributed.comm import tcp
from distributed.comm.core import CommClosedError
from tornado.iostream import IOStream, StreamClosedError

from daskslurm.auth import handshake
from daskslurm.auth.gate import Gate
from daskslurm.rundir import paths
from daskslurm.runtime import guard, private_names
from daskslurm.runtime.private_names import Use

PREFIX = "tcp+daskslurm://"
_CLIENTS_STREAM = "Client->Scheduler"  # Dask's name for it


def _watch_for_client(address: str) -> None:
    """So that a bare `Client` is told of its cluster's end. A job's own processes end with it."""
    if paths.RUN_VARIABLE not in os.environ:
        from daskslurm.runtime.watch import watch

        watch(address)


class TCP(tcp.TCP):
    """Proves itself on first use. In `connect`, the exchange would come under Dask's short time-out."""

    listener: str | None = None  # until it has proved itself
    _dialled = False

    async def _prove(self) -> None:
        assert self.stream is not None and self.listener is not None
        try:
            await guard.call(self.stream.read_bytes, self.stream.write, self.listener)
        except BaseException as error:
            self.abort()
            if isinstance(error, StreamClosedError | TimeoutError):
                raise CommClosedError(f"{self.listener} did not finish daskslurm's handshake") from None
            raise
        self.listener = None

    async def write(self, msg: Any, serializers: Any = None, on_error: str = "message") -> Any:
        if self.listener and self.stream:
            await self._prove()
            self._dialled = True
        if self._dialled and self.name == _CLIENTS_STREAM:
            self._dialled = False
            _watch_for_client(self.peer_address)
        return await super().write(msg, serializers, on_error)

    async def read(self, deserializers: Any = None) -> Any:
        if self.listener and self.stream:
            await self._prove()
        return await super().read(deserializers)


class Connector(tcp.TCPConnector):
    prefix = PREFIX
    comm_class = TCP

    async def connect(self, address: str, deserialize: bool = True, **connection_args: Any) -> TCP:
        guard.owner_key()
        comm: TCP = await super().connect(address, deserialize, **connection_args)
        assert comm.stream is not None
        comm.listener = guard.tunnels.get(address) or "{}:{}".format(*comm.stream.socket.getpeername())
        return comm


class Listener(tcp.TCPListener):
    prefix = PREFIX

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._key = guard.owner_key()
        self._gate = Gate()

    async def _prepare_stream(self, stream: IOStream, address: str) -> IOStream | None:
        own = "{}:{}".format(*stream.socket.getsockname())
        exchange = handshake.answer(stream.read_bytes, stream.write, self._key, own, guard.PATIENCE)
        return stream if await self._gate.admit(exchange, stream.close, address) else None


class Backend(tcp.TCPBackend):
    _connector_class = Connector
    _listener_class = Listener

    def __init__(self) -> None:
        private_names.require(Use.AUTHENTICATION)  # or a listener would let anybody in
