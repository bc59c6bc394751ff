"""Find out which of a node's GPUs are the job's."""

from collections.abc import Mapping
from dataclasses import dataclass

from daskslurm.node import amd, nvidia
from daskslurm.node.gpus import AMD, NVIDIA, Gpu, named_in


@dataclass(frozen=True)
class Inventory:
    gpus: tuple[Gpu, ...] = ()
    ungranted: tuple[Gpu, ...] = ()  # in view, though Slurm has given the job none
    problem: str = ""  # with some GPUs, or all
    guessed: bool = False


def take(device: str, granted: int | None, environ: Mapping[str, str], exported: Mapping[str, str]) -> Inventory:
    """List the GPUs. `granted` is None without Slurm, and `exported` has the user's variables that srun did not get."""
    if device == "cpu":
        return Inventory()
    named = named_in(environ, "CUDA_VISIBLE_DEVICES") or (device == "gpu-plain" and amd.visible_ids(environ, []))
    environ = {**exported, **environ}
    if granted == 0 and not named:
        # A site may leave other jobs' GPUs in view.
        found, problem = _find("gpu-plain" if device == "auto" else device, None, environ)
        return Inventory(ungranted=tuple(found), problem="" if device == "auto" else problem)
    found, problem = _find(device, granted or None, environ)
    if not found and not problem and not nvidia.has_driver():
        found = _by_name_alone(environ) if device == "gpu-plain" else []
        if not found and named_in(environ, "CUDA_VISIBLE_DEVICES") != [] and (granted or named):
            problem = "NVML Shared Library Not Found"
    guessed = bool(granted and not named and len(_find(device, None, environ)[0]) > len(found))
    return Inventory(tuple(found), problem=problem, guessed=guessed)


def _find(device: str, granted: int | None, environ: Mapping[str, str]) -> tuple[list[Gpu], str]:
    found, problem = nvidia.find_gpus(granted, environ) if nvidia.has_driver() else ([], "")
    if not found and device == "gpu-plain":
        found, amds_problem = amd.find_gpus(granted, environ)
        problem = amds_problem if found else problem or amds_problem
    return found, problem


def _by_name_alone(environ: Mapping[str, str]) -> list[Gpu]:
    """Make GPUs from their ids, for a container that hides both drivers. A plain worker needs no more."""
    vendor = AMD if "ROCR_VISIBLE_DEVICES" in environ or "HIP_VISIBLE_DEVICES" in environ else NVIDIA
    return [Gpu(one, "", "unknown GPU", 0, vendor=vendor) for one in amd.visible_ids(environ, []) or ()]
