"""Every private name that we use of Dask, dask-cuda, UCXX and CPython, by what needs it.

Any release of those may drop one. Its user then warns and takes the stock path, or refuses to go on.
"""

import functools
import importlib
from enum import Enum

from daskslurm.errors import DaskSlurmError

_FIX = "upgrade daskslurm, or install an earlier release of that package"


class Use(Enum):
    """Each name is `module:attribute`. With `#word`, that function's code must hold the word, as a name or as text."""

    CONFIG = ("dask.config:collect_env#DASK_INTERNAL_INHERIT_CONFIG",)
    FORKING = (
        "multiprocessing.process:BaseProcess._bootstrap",
        "multiprocessing.process:BaseProcess._Popen",
        "multiprocessing.context:SpawnProcess._start_method",
        "multiprocessing.context:set_spawning_popen",
        "multiprocessing.popen_forkserver:Popen._launch",
        "multiprocessing.popen_forkserver:Popen.__init__#_fds",
        "multiprocessing.popen_forkserver:Popen.DupFd",
        "multiprocessing.forkserver:read_signed",
        "multiprocessing.forkserver:write_signed",
        "distributed.nanny:get_mp_context",
        "distributed.process:get_mp_context",
    )
    WORKER_DEATHS = (
        "distributed.nanny:Nanny._on_worker_exit_sync",
        "distributed.worker_memory:NannyMemoryManager.__init__#_last_terminated_pid",
    )
    SHUFFLES = (
        "distributed.shuffle._scheduler_plugin:ShuffleSchedulerPlugin._calculate_worker_for#worker_restrictions",
        "distributed.shuffle._core:barrier_key",
    )
    AUTHENTICATION = (
        "distributed.comm.tcp:TCPListener._prepare_stream",
        "distributed.comm.tcp:TCPBackend._connector_class",
        "distributed.comm.tcp:TCPBackend._listener_class",
    )
    CLIENT_DEADLINE = ("distributed.client:Client._start",)
    OPEN_CLIENTS = ("distributed.client:Client._instances",)
    WIDGET = ("distributed.deploy.cluster:Cluster._widget", "distributed.deploy.cluster:Cluster._supports_scaling")
    GPU_WORKERS = ("dask_cuda.cuda_worker:Nanny",)
    UCX_COMMS = (
        "distributed_ucxx.ucxx:UCXX.__init__#_local_addr",
        "distributed_ucxx.ucxx:UCXX.__init__#_peer_addr",
        "distributed_ucxx.ucxx:_prepare_ucx_config",
    )
    UCX_QUERIES = ("ucxx.core:_get_ctx",)
    UCX_BUSY_PEERS = (
        "ucxx._lib_async.application_context:exchange_peer_info",
        "ucxx._lib_async.listener:exchange_peer_info",
    )
    UCX_WITHOUT_CONTEXT = ("ucxx._cuda_context:ensure_cuda_context",)


def exists(name: str) -> bool:
    module, _, rest = name.partition(":")
    attribute, _, word = rest.partition("#")
    try:
        found = functools.reduce(getattr, attribute.split("."), importlib.import_module(module))
    except (ModuleNotFoundError, AttributeError):
        return False
    code = getattr(found, "__code__", None)
    return not word or bool(code and (word in code.co_names or word in code.co_consts))


@functools.cache
def missing(use: Use) -> str:
    """The first of its names that is gone, or nothing."""
    return next((name for name in use.value if not exists(name)), "")


def warning(use: Use, effect: str) -> str:
    """Nothing if all is there."""
    return missing(use) and f"{missing(use)} is gone, so {effect}; {_FIX}"


def require(use: Use) -> None:
    if missing(use):
        raise DaskSlurmError(f"daskslurm needs {missing(use)}, which is gone", _FIX)
