"""Dask, dask-cuda and UCXX need a patch to start on a node with MIG.

Each asks NVML for a whole GPU's memory. For a GPU that is cut into slices, NVML refuses that to ordinary users.
"""

import functools
import os
from typing import Any

import pynvml


@functools.cache
def patch_memory_query() -> None:
    """Replace NVML's refusal with the figures of this process's slice or, without one, with "not supported"."""
    original = pynvml.nvmlDeviceGetMemoryInfo

    def memory_info(handle: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(handle, *args, **kwargs)
        except pynvml.NVMLError_NoPermission:
            own = os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0]
            if not own.startswith("MIG-"):
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED) from None
            return original(pynvml.nvmlDeviceGetHandleByUUID(own), *args, **kwargs)

    pynvml.nvmlDeviceGetMemoryInfo = memory_info
