"""The fork server imports libraries once for all the processes of a node.

Forks share whatever a module makes at import, such as a random generator, an id or a connection. So it imports only
libraries that have been checked for such state, and each worker imports the rest of --preload by itself.
"""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec

from daskslurm.errors import DaskSlurmError
from daskslurm.imports import hook, metadata
from daskslurm.process.importing import require
from daskslurm.process.program import COLLECTIONS
from daskslurm.protocol.spec import SCHEDULER, WORKERS, Spec

# Dask imports these on first use, which would be once in each worker.
_LAZY_IMPORTS = (
    "distributed.shuffle._worker_plugin",
    "distributed.spill",
    "distributed.protocol.numpy",
    "tornado.platform.asyncio",
    "numpy.random",
)
_ARROW_ALLOCATOR = "JE_ARROW_MALLOC_CONF"


def _has_gpus(spec: Spec) -> bool:
    return any(worker.is_cuda for worker in spec.node.workers)


@contextmanager
def through_import_cache(spec: Spec) -> Iterator[None]:
    with ExitStack() as stack:
        if hook.current:
            stack.enter_context(hook.current.starting(spec.import_fingerprints))
            stack.enter_context(metadata.from_cache(hook.current))
        yield


@contextmanager
def without_arrow_thread() -> Iterator[None]:
    """Keep pyarrow's allocator from starting a thread at import. Python warns of any thread when a process forks."""
    if _ARROW_ALLOCATOR in os.environ:
        yield
        return
    os.environ[_ARROW_ALLOCATOR] = "background_thread:false"
    try:
        yield
    finally:
        del os.environ[_ARROW_ALLOCATOR]


def load_dask(spec: Spec) -> None:
    if _has_gpus(spec):
        require("distributed")
        return
    # distributed imports rmm for GPU metrics alone, and that takes a fifth of a second.
    sys.modules["rmm"] = None  # type: ignore[assignment]
    require("distributed")
    del sys.modules["rmm"]


def load(spec: Spec) -> None:
    require("daskslurm.forkserver.roles")
    if SCHEDULER in spec.children:
        require("daskslurm.scheduler.main")
    if WORKERS in spec.children and spec.shared.fork:
        _load_for_workers(spec, _has_gpus(spec))
    # The user's paths come last, so that their files cannot shadow Dask's modules or slow down the search for them.
    sys.path[:0] = spec.import_paths
    for name in spec.shared.preload if WORKERS in spec.children else ():
        if name.endswith(".py") and not os.path.isfile(name):
            raise DaskSlurmError(f"{name} is not a file on this node", "correct --preload")
    if pynvml := sys.modules.get("pynvml"):
        with suppress(pynvml.NVMLError):  # It may not be open. Each process opens it again.
            pynvml.nvmlShutdown()


def _load_for_workers(spec: Spec, has_gpus: bool) -> None:
    import dask
    from distributed.comm.registry import get_backend
    from distributed.diagnostics import nvml
    from distributed.versions import get_versions

    for name in ("numpy", "pandas"):
        if find_spec(name):
            require(name)
    routes = dask.config.get("distributed.worker.http.routes")
    for_dask_cuda = ["dask.dataframe"] if has_gpus else []
    collections = [name for name in (*spec.shared.collections, *spec.shared.preload) if name in COLLECTIONS]
    for name in (*_LAZY_IMPORTS, *routes, *collections, *for_dask_cuda):
        with suppress(Exception):  # The process that needs the module meets the error again, and reports it.
            importlib.import_module(name)
    get_versions()
    if not has_gpus:
        nvml.init_once()  # A missing driver is then searched for only once.
    try:
        get_backend(spec.shared.protocol)  # This searches every installed package.
    except ValueError:
        cause = f"Dask does not find the {spec.shared.protocol} backend"
        raise DaskSlurmError(cause, "install daskslurm with pip; PYTHONPATH alone is not enough") from None
