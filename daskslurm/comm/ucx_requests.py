"""UCXX must not give up on a request while UCX still owns its buffer.

UCXX frees a request's buffer as soon as the wait for it is cancelled or times out. UCX then reads or writes freed
memory once the peer answers. So no such wait is ever cancelled here: we close the endpoint instead.
"""

import asyncio
import functools
import importlib
import logging
import os
from collections.abc import Callable, Coroutine
from importlib.util import find_spec
from typing import Any, TypeVar

import dask
from dask.utils import parse_bytes
from distributed.comm.core import CommClosedError
from distributed_ucxx import ucxx as stock

from daskslurm import compat
from daskslurm.auth.pending import PendingHandshakes
from daskslurm.comm import authentication
from daskslurm.compat import Feature

T = TypeVar("T")
logger = logging.getLogger("distributed.daskslurm")
_CLOSE_TIMEOUT_NS = 10 * 10**9
_CHECK_EVERY = 5.0  # A wait ends at the second check after its endpoint has closed.
_RMM_ALIGNMENT = 256

_running: set[asyncio.Task[Any]] = set()
# All of a process's UCX listeners share this, for UCXX's exchange of tags and for our handshake.
handshakes = PendingHandshakes()


def start(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task that is kept with its buffers until it ends, whether or not anyone still waits for it."""
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_forget)
    return task


def _forget(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    if not task.cancelled():
        task.exception()  # Otherwise asyncio would log that it was never retrieved.


async def finish(work: Coroutine[Any, Any, T], close_endpoint: Callable[[], None], is_closed: Callable[[], bool]) -> T:
    """Await `work`, and never cancel it. If the caller is cancelled, the endpoint is closed instead.

    UCXX may never end a request that was made just as its endpoint closed. So `work` gets a short time after
    the endpoint has closed, which includes deserializing what has arrived, and then the caller gets an error. A
    request that never ends keeps its buffers for as long as the process lives.
    """
    task = start(work)
    try:
        await asyncio.wait([task], timeout=_CHECK_EVERY)
        while not task.done():
            was_closed = is_closed()
            await asyncio.wait([task], timeout=_CHECK_EVERY)
            if was_closed and not task.done():
                close_endpoint()
                raise CommClosedError("the UCX endpoint has closed")
        return task.result()
    except asyncio.CancelledError:
        close_endpoint()
        raise


def has_cuda() -> bool:
    """Return False in the processes of a node with no dask-cuda workers."""
    return dask.config.get("distributed-ucxx.create-cuda-context", None) is not False


def start_ucx() -> None:
    """Initialise UCX, which must happen before any endpoint or listener is made."""
    _prepare()
    stock.init_once()


def limit_pool() -> None:
    """Make the scheduler's RMM pool again with a maximum, which distributed-ucxx cannot give it.

    A pool never shrinks, and this one shares its GPU with a worker's.
    """
    if (size := dask.config.get("distributed-ucxx.rmm.pool-size", None)) and find_spec("rmm"):
        import rmm

        size = parse_bytes(size) // _RMM_ALIGNMENT * _RMM_ALIGNMENT
        rmm.reinitialize(pool_allocator=True, initial_pool_size=size, maximum_pool_size=2 * size)


@functools.cache
def _prepare() -> None:
    compat.require(Feature.UCX_COMMS)
    if has_cuda():
        stock.init_once()  # This makes the CUDA context, which must come before the import of ucxx.
    else:
        stock.setup_config()
        # Otherwise the defaults that the import sets would override these.
        os.environ.update(stock._prepare_ucx_config()[1])
        # The progress thread would put a context on the first GPU in view, in every CPU worker.
        _replace(Feature.UCX_WITHOUT_CONTEXT, lambda _: lambda device_id=0: None)
    _replace(Feature.UCX_BUSY_PEERS, lambda original: functools.partial(_exchange_tags, original))
    for warning in warnings():
        logger.warning(warning)


def warnings() -> list[str]:
    """Return warnings about private names that are gone. UCX must have started."""
    found = [compat.warning(Feature.UCX_BUSY_PEERS, "a busy worker may break UCX's connections")]
    if not has_cuda():
        found.append(compat.warning(Feature.UCX_WITHOUT_CONTEXT, "CPU workers may each take memory on a GPU"))
    return list(filter(None, found))


def _replace(use: Feature, wrap: Callable[[Any], Any]) -> None:
    if compat.missing(use):
        return
    for name in use.value:
        module_name, _, attribute = name.partition(":")
        module = importlib.import_module(module_name)
        setattr(module, attribute, wrap(getattr(module, attribute)))


async def _exchange_tags(original: Any, endpoint: Any, msg_tag: int, listener: bool, connect_timeout: float) -> Any:
    """Open a connection with our time-out. UCXX allows 5 s, which any task that holds the GIL can exceed."""
    tags = {}

    def close() -> None:
        endpoint.close_blocking(period=_CLOSE_TIMEOUT_NS, max_attempts=1)

    async def exchange() -> None:
        async with asyncio.timeout(authentication.HANDSHAKE_TIMEOUT):
            work = original(endpoint, msg_tag, listener, connect_timeout=None)
            tags.update(await finish(work, close, lambda: not endpoint.alive))

    if not listener:
        await exchange()
    elif not await handshakes.run(exchange(), close, "a UCX peer"):
        raise CommClosedError("the caller did not finish the handshake")
    return tags
