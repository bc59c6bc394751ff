"""GPU workers are built by dask-cuda."""

import os
from importlib.util import find_spec
from typing import Any, TypeVar

import dask
import dask_cuda.cuda_worker
from dask_cuda.plugins import CPUAffinity
from distributed import Nanny, Worker

from daskslurm import compat
from daskslurm.compat import Feature
from daskslurm.plan.model import GpuShape
from daskslurm.process import keywords

N = TypeVar("N", bound=Nanny)
# dask-cuda overwrites these keys of Dask's config with its own arguments.
_TRANSPORTS = {
    "tcp": "enable_tcp_over_ucx",
    "nvlink": "enable_nvlink",
    "infiniband": "enable_infiniband",
    "rdmacm": "enable_rdmacm",
}


def make_nanny(nanny_class: type[N], scheduler: str, gpu: GpuShape, options: dict[str, Any]) -> N:
    """Build a nanny with one GPU visible. With several, CUDAWorker gives worker i the CPUs and memory of GPU 2i."""
    compat.require(Feature.GPU_WORKERS)
    keywords.check("--worker-option", options, dask_cuda.cuda_worker.CUDAWorker, Nanny, Worker)
    defaults: dict[str, Any] = {
        keyword: dask.config.get(f"distributed-ucxx.{key}", None) for key, keyword in _TRANSPORTS.items()
    }
    defaults |= {"rmm_pool_size": gpu.pool or None, "device_memory_limit": gpu.spill_at or None}
    defaults["rmm_maximum_pool_size"] = gpu.pool_maximum or None
    if gpu.pool and find_spec("cupy"):
        defaults["rmm_allocator_external_lib_list"] = ["cupy"]
    if isinstance(resources := options.get("resources"), dict):
        options = options | {"resources": " ".join(f"{name}={amount}" for name, amount in resources.items())}
    dask_cuda.cuda_worker.Nanny = nanny_class
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu.id
    nanny: N = dask_cuda.cuda_worker.CUDAWorker(scheduler, **(defaults | options)).nannies[0]
    nanny.env["RAPIDS_NO_INITIALIZE"] = "True"
    # dask-cuda's affinity takes no notice of the CPUs that the job holds.
    plugins = [plugin for plugin in nanny.worker_kwargs["plugins"] if not isinstance(plugin, CPUAffinity)]
    nanny.worker_kwargs["plugins"] = plugins
    return nanny
