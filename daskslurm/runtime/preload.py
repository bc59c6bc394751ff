"""What the fork server imports, once for all the processes of a node."""

import ctypes
import importlib
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from daskslurm.errors import DaskSlurmError, UsageError
from daskslurm.imports import hook, metadata
from daskslurm.runtime.spec import SCHEDULER, WORKERS, Spec

_CUDA_NOT_INITIALIZED = 3
# Dask imports these on first use, which would be once in each worker.
_LATE = (
    *("distributed.shuffle._worker_plugin", "distributed.spill", "distributed.protocol.numpy"),
    *("tornado.platform.asyncio", "numpy.random"),
)


def _has_gpus(spec: Spec) -> bool:
    return any(worker.is_cuda for worker in spec.node.workers)


@contextmanager
def through_import_cache(spec: Spec) -> Iterator[None]:
    with ExitStack() as stack:
        if hook.current:
            stack.enter_context(hook.current.starting(spec.import_seals))
            stack.enter_context(metadata.from_cache(hook.current))
        yield


def load_dask(spec: Spec) -> None:
    if _has_gpus(spec):
        _require("distributed")
        return
    # distributed imports rmm for GPU metrics alone, and that takes a fifth of a second.
    sys.modules["rmm"] = None  # type: ignore[assignment]
    _require("distributed")
    del sys.modules["rmm"]


def load(spec: Spec) -> None:
    _require("daskslurm.runtime.roles")
    if SCHEDULER in spec.children:
        _require("daskslurm.runtime.scheduler_role")
    forks_workers = WORKERS in spec.children and spec.shared.fork
    if forks_workers:
        _load_for_workers(spec, _has_gpus(spec))
    # Only now, so that a user's file cannot shadow a module of Dask's, nor slow down the search for one.
    sys.path[:0] = spec.import_paths
    for file in (name for name in spec.shared.preload if name.endswith(".py")):  # each worker runs it by itself
        if not os.path.isfile(file):
            raise DaskSlurmError(f"{file} is not a file on this node", "correct --preload")
    for name in spec.shared.preload if forks_workers else ():
        if name.endswith(".py"):
            continue
        _require(name, "correct --preload, or install the module")
        if started := _started_device():
            cause = f"importing {name} starts {started}, which a forked worker cannot then use"
            raise UsageError(cause, f"leave {name} out of --preload, or pass --start-method spawn")
    if pynvml := sys.modules.get("pynvml"):
        with suppress(pynvml.NVMLError):  # if it is open: each process opens it again
            pynvml.nvmlShutdown()


def _load_for_workers(spec: Spec, has_gpus: bool) -> None:
    import dask
    from distributed.comm.registry import get_backend
    from distributed.diagnostics import nvml
    from distributed.versions import get_versions

    for name in ("numpy", "pandas"):
        if find_spec(name):
            _require(name)
    routes = dask.config.get("distributed.worker.http.routes")
    dask_cudas = ["dask.dataframe"] if has_gpus else []
    for name in (*_LATE, *routes, *spec.shared.collections, *dask_cudas):
        with suppress(Exception):  # whoever needs it meets the error again, and reports it
            importlib.import_module(name)
    get_versions()
    if not has_gpus:
        nvml.init_once()  # a missing driver is then searched for only once
    try:
        get_backend(spec.shared.protocol)  # a search through every installed package
    except ValueError:
        cause = f"Dask does not find the {spec.shared.protocol} backend"
        raise DaskSlurmError(cause, "install daskslurm with pip; PYTHONPATH alone is not enough") from None


def _require(name: str, fix: str = "repair the Python environment on this node") -> None:
    try:
        importlib.import_module(name)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        raise DaskSlurmError(f"cannot import {name}: {type(error).__name__}: {error}", fix) from None


def loaded_library(name: str) -> str | None:
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    return next((line.split(maxsplit=5)[5] for line in lines if f"/{name}" in line), None)


def _started_device() -> str | None:
    if "ucxx" in sys.modules:
        return "UCX"
    if any(os.path.realpath(file) == "/dev/kfd" for file in Path("/proc/self/fd").iterdir()):
        return "ROCm"
    if driver := loaded_library("libcuda.so"):
        status = ctypes.CDLL(driver).cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p()))
        return "CUDA" if status != _CUDA_NOT_INITIALIZED else None
    return None
