"""The GPUs that this process may use, from NVML. Nothing here starts CUDA."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Gpu:
    id: str  # as CUDA_VISIBLE_DEVICES names it
    uuid: str
    model: str
    memory: int
    cpus: tuple[int, ...] = ()  # near it, and open to this job
    nvlink: bool = False
    exclusive: bool = False


def find_gpus(granted: int | None, environ: Mapping[str, str] = os.environ) -> tuple[list[Gpu], str]:
    """The GPUs, or why those that were `granted` (None without Slurm) cannot be seen."""
    visible = environ.get("CUDA_VISIBLE_DEVICES")
    ids = [part.strip() for part in (visible or "").split(",") if part.strip()]
    # A site may leave other jobs' GPUs in view, so under Slurm only those that it names are ours.
    if ids[:1] in (["-1"], ["NoDevFiles"]) or (not ids and (visible is not None or granted == 0)):
        return [], ""
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            ids = ids or [str(index) for index in range(pynvml.nvmlDeviceGetCount())][:granted]
            return [_describe(pynvml, one) for one in ids], ""
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        return [], str(error) if ids or granted else ""


def _handle(nvml: Any, device: str) -> Any:
    if device.isdigit():
        return nvml.nvmlDeviceGetHandleByIndex(int(device))
    if device.startswith("GPU-"):  # CUDA takes any unique start of a UUID, NVML only the whole
        for index in range(nvml.nvmlDeviceGetCount()):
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
    return Gpu(
        id=device,
        uuid=nvml.nvmlDeviceGetUUID(handle),
        model=nvml.nvmlDeviceGetName(whole),
        memory=memory,
        cpus=tuple(cpu for cpu in allowed if mask[cpu // 64] >> cpu % 64 & 1),
        nvlink=not is_slice and any(map(link_is_up, range(nvml.NVML_NVLINK_MAX_LINKS))),
        exclusive=compute_mode == nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
    )
