"""Lets Dask, dask-cuda and UCXX start on a node with MIG.

Each asks NVML for a whole GPU's memory. For a GPU that is cut into slices, NVML refuses that to ordinary users.
"""

import functools
import os
from typing import Any

import pynvml


@functools.cache
def answer_for_whole_gpus() -> None:
    """A refusal becomes the figures of this process's slice or, without one, the "not supported" that all expect."""
    ask = pynvml.nvmlDeviceGetMemoryInfo

    def memory_info(handle: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return ask(handle, *args, **kwargs)
        except pynvml.NVMLError_NoPermission:
            own = os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0]
            if not own.startswith("MIG-"):
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED) from None
            return ask(pynvml.nvmlDeviceGetHandleByUUID(own), *args, **kwargs)

    pynvml.nvmlDeviceGetMemoryInfo = memory_info
