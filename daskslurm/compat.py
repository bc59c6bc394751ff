"""This module lists every private name that we use in another package, and every attribute that we replace there.

Any release of those packages may drop one. tests/unit/test_compat.py fails if a name is unlisted, or gone upstream.
Each is written `module:attribute`. With `#word`, that function's code must hold the word, as a name or as text.
"""

import functools
import importlib
from enum import Enum

from daskslurm.errors import DaskSlurmError

_FIX = "upgrade daskslurm, or install an earlier release of that package"


class Feature(Enum):
    """Each feature checks its names at run time. If one is gone, it warns and takes Dask's own path, or fails."""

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
        "distributed.client:Future._uid",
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
    BULK_TRANSFERS = (
        "tornado.iostream:IOStream._handle_events",
        "tornado.iostream:IOStream._handle_events#_state",
        *(f"tornado.iostream:IOStream.{name}" for name in ("read_from_fd", "write_to_fd", "close_fd")),
    )
    CLIENT_TIMEOUT = ("distributed.client:Client._start",)
    OPEN_CLIENTS = (
        "distributed.client:Client._instances",
        "distributed.client:Client._start#_handle_report_task",
        "distributed.client:Client.__init__#_set_config",
        "distributed.client:_global_client_index",
    )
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


# Only the tests check these.
UNCHECKED = (
    # The scheduler changes these.
    "distributed.batched:BatchedSend.__init__#interval",
    "distributed.core:Server.__init__#handlers",
    "distributed.core:Server.__init__#stream_handlers",
    "distributed.scheduler:Scheduler.__init__#idle_since",
    "distributed.scheduler:Scheduler.__init__#idle_timeout",
    "distributed.scheduler:Scheduler.__init__#preloads",
    "distributed.scheduler:Scheduler.stimulus_queue_slots_maybe_opened",
    "distributed.scheduler:SchedulerState.__init__#WORKER_SATURATION",
    "distributed.scheduler:TaskPrefix.suspicious",
    "distributed.scheduler:TaskState.suspicious",
    "distributed.scheduler:WorkerState.last_seen",
    "distributed.shuffle._scheduler_plugin:ShuffleSchedulerPlugin._calculate_worker_for",
    "distributed.versions:error_message",
    # The dashboard changes these.
    "distributed.http.routing:RoutingApplication.find_handler",
    "distributed.http.scheduler.info:rel_path_statics",
    "tornado.http1connection:HTTP1ConnectionParameters.__init__#header_timeout",
    "tornado.httputil:HTTPServerRequest.__init__#path",
    "tornado.httputil:HTTPServerRequest.__init__#uri",
    "tornado.web:Application.log_request#log_function",
    "tornado.web:Application.__init__#settings",
    # Nannies and workers change these.
    "dask_cuda.plugins:RMMSetup.__init__#initial_pool_size",
    "distributed.core:Server.__init__#_last_tick",
    "distributed.core:Server.__init__#_last_tick_cycle",
    "distributed.nanny:Nanny.__init__#env",
    "distributed.nanny:Nanny.__init__#pre_spawn_env",
    "distributed.nanny:Nanny.__init__#preloads",
    "distributed.nanny:Nanny.__init__#worker_kwargs",
    "distributed.system_monitor:SystemMonitor.get_process_memory",
    "distributed.worker:Worker.__init__#preloads",
    "distributed.worker:Worker.__init__#services",
    "pynvml:nvmlDeviceGetMemoryInfo",
    "tornado.ioloop:PeriodicCallback.__init__#callback_time",
    "xarray.backends.file_manager:CachingFileManager.__del__",
    # The fork server imports this ahead of the workers.
    "distributed.shuffle._worker_plugin:ShuffleWorkerPlugin",
    # The UCX comms change these.
    "distributed.comm.core:Comm.__init__#allow_offload",
    "distributed.comm.core:Comm.__init__#deserialize",
    "distributed.comm.registry:backends",
    # The import cache uses or changes these.
    "importlib.machinery:SourceFileLoader.get_code",
    "importlib.metadata:PathDistribution.__init__#_path",
    "importlib.metadata:PathDistribution.read_text",
    # `resume` uses or changes these.
    *(f"dask._task_spec:{name}" for name in ("Alias", "DataNode", "Task", "TaskRef", "convert_legacy_graph")),
    "dask._task_spec:_execute_subgraph",
    "dask.array:store",
    "dask.array.random:_apply_random",
    "dask.array.random:_cached_states",
    "dask.array.random:RandomState.__init__#_numpy_state",
    "numpy.random:RandomState._bit_generator",
    "numpy.random.mtrand:_rand",
    "random:_inst",
    "xarray.backends.file_manager:CachingFileManager.__getstate__",
    # `Cluster` uses or changes these.
    "distributed.core:rpc.__init__#connection_args",
    "distributed.deploy.adaptive:Adaptive.__init__#periodic_callback",
    "distributed.deploy.cluster:Cluster.__init__#_adaptive",
    "distributed.deploy.cluster:Cluster.__init__#scheduler_comm",
    "distributed.deploy.cluster:Cluster._scaling_status",
    "distributed.deploy.cluster:Cluster.name",
)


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
def missing(use: Feature) -> str:
    """Return the first of its names that is gone, or an empty string."""
    return next((name for name in use.value if not exists(name)), "")


def warning(use: Feature, effect: str) -> str:
    """Return a warning that names `effect`, or an empty string if no name is gone."""
    return f"{missing(use)} is gone, so {effect}; {_FIX}" if missing(use) else ""


def require(use: Feature) -> None:
    if missing(use):
        raise DaskSlurmError(f"daskslurm needs {missing(use)}, which is gone", _FIX)
