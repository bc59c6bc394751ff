"""Keeps UCXX from giving up on a request while UCX still owns its buffer.

UCXX frees a request's buffer as soon as the wait for it is cancelled or times out. UCX then reads or writes freed
memory once the peer answers. So no such wait is ever cancelled here: we close the endpoint, which ends its requests.
"""

import asyncio
import functools
import importlib
import logging
import os
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import dask
from distributed.comm.core import CommClosedError
from distributed_ucxx import ucxx as stock

from daskslurm.auth.gate import Gate
from daskslurm.runtime import guard, private_names
from daskslurm.runtime.private_names import Use

T = TypeVar("T")
logger = logging.getLogger("distributed.daskslurm")
_CLOSE_DEADLINE_NS = 10 * 10**9
_running: set[asyncio.Task[Any]] = set()
# One for all of a process's UCX listeners, and for both of a caller's first steps.
gate = Gate()


def start(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A task that is kept, and its buffers with it, until it ends, whether or not anyone still waits for it."""
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_forget)
    return task


def _forget(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    if not task.cancelled():
        task.exception()  # or asyncio would log that nobody saw it


async def finish(work: Coroutine[Any, Any, T], close_endpoint: Callable[[], None]) -> T:
    """Await `work`. If the caller is cancelled, `work` is not: it ends when UCX notices the closed endpoint."""
    try:
        return await asyncio.shield(start(work))
    except asyncio.CancelledError:
        close_endpoint()
        raise


def has_cuda() -> bool:
    """False in the processes of a node with no dask-cuda workers."""
    return dask.config.get("distributed-ucxx.create-cuda-context", None) is not False


def start_ucx() -> None:
    """Call this before any endpoint or listener is made."""
    _prepare()
    stock.init_once()


@functools.cache
def _prepare() -> None:
    private_names.require(Use.UCX_COMMS)
    if has_cuda():
        stock.init_once()  # it makes the CUDA context, which must come before the import of ucxx
    else:
        stock.setup_config()
        os.environ.update(stock._prepare_ucx_config()[1])  # or the defaults that the import sets would beat these
        # The progress thread would put a context on the first GPU in view, in every CPU worker.
        _replace(Use.UCX_WITHOUT_CONTEXT, lambda _: lambda device_id=0: None)
    _replace(Use.UCX_BUSY_PEERS, lambda original: functools.partial(_exchange_tags, original))
    for warning in warnings():
        logger.warning(warning)


def warnings() -> list[str]:
    """Only once UCX has started."""
    found = [private_names.warning(Use.UCX_BUSY_PEERS, "a busy worker may break UCX's connections")]
    if not has_cuda():
        found.append(private_names.warning(Use.UCX_WITHOUT_CONTEXT, "CPU workers may each take memory on a GPU"))
    return list(filter(None, found))


def _replace(use: Use, wrap: Callable[[Any], Any]) -> None:
    if private_names.missing(use):
        return
    for name in use.value:
        module_name, _, attribute = name.partition(":")
        module = importlib.import_module(module_name)
        setattr(module, attribute, wrap(getattr(module, attribute)))


async def _exchange_tags(original: Any, endpoint: Any, msg_tag: int, listener: bool, connect_timeout: float) -> Any:
    """A connection's first step. UCXX allows it 5 s, which any task that holds the GIL can exceed."""
    tags = {}

    def close() -> None:
        endpoint.close_blocking(period=_CLOSE_DEADLINE_NS, max_attempts=1)

    async def exchange() -> None:
        async with asyncio.timeout(guard.PATIENCE):
            tags.update(await finish(original(endpoint, msg_tag, listener, connect_timeout=None), close))

    if not listener:
        await exchange()
    elif not await gate.admit(exchange(), close, "a UCX peer"):
        raise CommClosedError("the caller did not finish the handshake")
    return tags
