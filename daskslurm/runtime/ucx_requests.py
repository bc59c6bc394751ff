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
from daskslurm.runtime import guard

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
    if has_cuda():
        stock.init_once()  # it makes the CUDA context, which must come before the import of ucxx
    else:
        stock.setup_config()
        os.environ.update(stock._prepare_ucx_config()[1])  # or the defaults that the import sets would beat these
        # The progress thread would put a context on the first GPU in view, in every CPU worker.
        _replace("ucxx._cuda_context", "ensure_cuda_context", lambda _: lambda device_id=0: None)
    for module in ("ucxx._lib_async.application_context", "ucxx._lib_async.listener"):
        _replace(module, "exchange_peer_info", lambda original: functools.partial(_exchange_tags, original))


def _replace(module_name: str, name: str, wrap: Callable[[Any], Any]) -> None:
    try:
        module = importlib.import_module(module_name)
        setattr(module, name, wrap(getattr(module, name)))
    except (ModuleNotFoundError, AttributeError):
        logger.warning("This UCXX has no %s.%s, so daskslurm cannot correct its behaviour", module_name, name)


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
