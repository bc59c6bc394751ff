"""Find NVIDIA's GPUs through NVML. Nothing here starts CUDA."""

import ctypes
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from daskslurm.node.gpus import Gpu, named_in

T = TypeVar("T")


def has_driver() -> bool:
    """Return whether NVML loads. This is much quicker than importing pynvml."""
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True


def find_gpus(granted: int | None, environ: Mapping[str, str] = os.environ) -> tuple[list[Gpu], str]:
    """Return the GPUs that work, and what is wrong with the others. `granted` limits them if no variable does."""
    ids = named_in(environ, "CUDA_VISIBLE_DEVICES")
    if ids == []:
        return [], ""
    import pynvml

    try:
        pynvml.nvmlInit()
        ids = ids or [str(index) for index in range(pynvml.nvmlDeviceGetCount())][:granted]
    except pynvml.NVMLError as error:
        return [], str(error) if ids or granted else ""
    found, problems = [], []
    for one in ids:
        try:
            found.append(_describe(pynvml, one))
        except pynvml.NVMLError as error:
            problems.append(f"GPU {one}: {error}")
    pynvml.nvmlShutdown()
    return found, ", ".join(problems)


def _handle(nvml: Any, device: str) -> Any:
    if device.isdigit():
        return nvml.nvmlDeviceGetHandleByIndex(int(device))
    if device.startswith("GPU-"):  # CUDA takes any unique prefix of a UUID, and NVML only a whole one.
        for index in range(nvml.nvmlDeviceGetCount()):
            with suppress(nvml.NVMLError):  # It may be another job's GPU that fails.
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
                if nvml.nvmlDeviceGetUUID(handle).startswith(device):
                    return handle
    return nvml.nvmlDeviceGetHandleByUUID(device)


def _describe(nvml: Any, device: str) -> Gpu:
    def optional(ask: Callable[[], T], otherwise: T) -> T:
        try:
            return ask()
        except nvml.NVMLError:
            return otherwise

    def link_is_up(link: int) -> bool:
        return bool(optional(lambda: nvml.nvmlDeviceGetNvLinkState(whole, link), 0))

    handle = _handle(nvml, device)
    is_slice = device.startswith("MIG-")
    whole = nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle) if is_slice else handle
    allowed = sorted(os.sched_getaffinity(0))
    words = allowed[-1] // 64 + 1
    mask = optional(lambda: list(nvml.nvmlDeviceGetCpuAffinity(whole, words)), [0] * words)
    compute_mode = optional(lambda: nvml.nvmlDeviceGetComputeMode(whole), None)
    # Some GPUs share the host's memory and report none of their own.
    memory = optional(lambda: nvml.nvmlDeviceGetMemoryInfo(handle).total, 0)
    uuid = nvml.nvmlDeviceGetUUID(handle)
    return Gpu(
        id=uuid if device.startswith("GPU-") else device,  # Dask and dask-cuda need a whole UUID.
        uuid=uuid,
        model=nvml.nvmlDeviceGetName(whole),
        memory=memory,
        cpus=tuple(cpu for cpu in allowed if mask[cpu // 64] >> cpu % 64 & 1),
        nvlink=not is_slice and any(map(link_is_up, range(nvml.NVML_NVLINK_MAX_LINKS))),
        exclusive=compute_mode == nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        driver=optional(nvml.nvmlSystemGetDriverVersion, ""),
    )
