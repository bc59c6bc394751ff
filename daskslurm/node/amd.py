"""Find AMD's GPUs in the kernel's KFD topology. Nothing here starts ROCm."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from daskslurm.node import sysfs
from daskslurm.node.gpus import AMD, Gpu, named_in


def find_gpus(granted: int | None, environ: Mapping[str, str], root: Path = Path("/")) -> tuple[list[Gpu], str]:
    """Return the GPUs that work, and what is wrong with the others. Both are empty without AMD's driver."""
    present = list(_present(root))
    if not present:
        return [], ""
    by_name = {name: gpu for gpu in present for name in (gpu.id, gpu.uuid.lower())}
    ids = visible_ids(environ, [gpu.id for gpu in present])
    if ids is None:
        return present[:granted], ""
    missing = [one for one in ids if one.lower() not in by_name]
    problem = f"AMD's driver has no GPU {', '.join(missing)}" if missing else ""
    return [replace(by_name[one.lower()], id=one) for one in ids if one not in missing], problem


def visible_ids(environ: Mapping[str, str], present: list[str]) -> list[str] | None:
    """Return the visible GPUs by ROCr's ids, or None for all. HIP's variable picks from those that ROCr's allows."""
    ids, picked = named_in(environ, "ROCR_VISIBLE_DEVICES"), named_in(environ, "HIP_VISIBLE_DEVICES")
    if picked is None:
        return named_in(environ, "CUDA_VISIBLE_DEVICES") if ids is None else ids
    left = present if ids is None else ids
    return [left[int(one)] if one.isdecimal() and int(one) < len(left) else one for one in picked]


def _present(root: Path) -> Iterator[Gpu]:
    """Yield the GPUs numbered as by ROCr, which skips a GPU whose device it cannot open."""
    topology = root / "sys/class/kfd/kfd/topology/nodes"
    index = 0
    for name in sorted(sysfs.names(topology), key=int):
        node = _properties(topology / name / "properties")
        render = f"renderD{node.get('drm_render_minor')}"
        if not node.get("simd_count") or not _can_open(root / "dev/dri" / render):
            continue
        device = root / "sys/class/drm" / render / "device"
        near = int(sysfs.read(device / "local_cpus").replace(",", "") or "0", 16)
        yield Gpu(
            id=str(index),
            uuid=f"GPU-{node.get('unique_id', 0):016x}",
            model=sysfs.read(device / "product_name") or "AMD GPU",
            memory=sysfs.number(device / "mem_info_vram_total") or 0,
            cpus=tuple(cpu for cpu in sorted(os.sched_getaffinity(0)) if near >> cpu & 1),
            vendor=AMD,
            driver=sysfs.read(root / "sys/module/amdgpu/version"),
        )
        index += 1


def _properties(path: Path) -> dict[str, int]:
    rows = (line.partition(" ") for line in sysfs.read(path).splitlines())
    return {name: int(value) for name, _, value in rows if value.isdecimal()}


def _can_open(device: Path) -> bool:
    """Try to open the device, since a cgroup's refusal does not show in the file's mode."""
    try:
        os.close(os.open(device, os.O_RDWR))
    except OSError:
        return False
    return True
