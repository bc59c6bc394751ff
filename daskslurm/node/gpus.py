"""Describe a GPU, and read and write the variables that say which GPUs a process sees."""

from collections.abc import Mapping
from dataclasses import dataclass

NVIDIA, AMD = "NVIDIA", "AMD"


@dataclass(frozen=True)
class Gpu:
    id: str  # as the vendor's variable names it
    uuid: str
    model: str
    memory: int  # 0 if it is not known, or is the host's
    cpus: tuple[int, ...] = ()  # near it, and open to this job
    nvlink: bool = False
    exclusive: bool = False
    vendor: str = NVIDIA
    driver: str = ""  # its version

    @property
    def is_slice(self) -> bool:
        return self.id.startswith("MIG-")


def named_in(environ: Mapping[str, str], variable: str) -> list[str] | None:
    """Return the GPUs that a variable lets a process see, or None if it sets no limit."""
    value = environ.get(variable)
    if value is None or value == "NoDevFiles":  # Slurm sets this for GPUs that it counts and cannot name.
        return None
    ids = [part.strip() for part in value.split(",") if part.strip()]
    return ids[: ids.index("-1")] if "-1" in ids else ids


def showing(vendor: str, ids: list[str]) -> dict[str, str]:
    """Return the variables with which a process sees only these GPUs, in this order."""
    if vendor == NVIDIA:
        return {"CUDA_VISIBLE_DEVICES": ",".join(ids)}
    # HIP applies each of the others to what ROCr has left, and Slurm sets them to ROCr's numbers.
    remaining = ",".join(map(str, range(len(ids))))
    filters = dict.fromkeys(("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"), remaining)
    return {"ROCR_VISIBLE_DEVICES": ",".join(ids)} | filters
