"""What to ask of sbatch for a node like one of a running job's."""

import math
import re
from typing import Any

from daskslurm.slurm.job import Job, Share

_AS_THEY_ARE = {"Account": "account", "QOS": "qos", "Features": "constraint", "Reservation": "reservation"}


def of(job: Job, node: str) -> dict[str, Any]:
    """By the names of our options."""
    asked, share = job.asked, job.shares.get(node) or Share()
    nodes = len(job.components[0]) or 1
    shape: dict[str, Any] = {option: asked.get(name) for name, option in _AS_THEY_ARE.items()}
    shape |= {"partition": job.partition, "clusters": job.cluster or None}
    if job.end and job.start:
        shape["time"] = str(math.ceil((job.end - job.start) / 60))
    if asked.get("OverSubscribe") == "NO":
        shape["exclusive"] = True
    else:
        shape["cpus_per_task"] = str(share.cpus or max(1, int(asked.get("NumCPUs", "1")) // nodes))
    if gpus := math.ceil(job.gpus[0] / nodes) if share.gpus is None else share.gpus:
        kinds = ",".join(asked.get(f"TresPer{what}", "") for what in ("Node", "Job", "Task"))
        model = re.search(r"gpu:([^:=,]*[^\d:=,][^:=,]*)", kinds)
        shape["gres"] = f"gpu:{model[1]}:{gpus}" if model else f"gpu:{gpus}"
    if per_gpu := re.search(r"gpu[:=](\d+)", asked.get("MemPerTres", "")):
        shape["mem_per_gpu"] = per_gpu[1]
    elif "MinMemoryCPU" in asked:
        shape["mem_per_cpu"] = _in_whole_units(asked["MinMemoryCPU"])
    elif asked.get("MinMemoryNode", "0") != "0" or share.memory:  # 0 is also shown where memory is not tracked
        shape["mem"] = _in_whole_units(asked.get("MinMemoryNode", "0"))
    return shape


def _in_whole_units(size: str) -> str:
    """scontrol shows 1.50G, which sbatch does not take."""
    if match := re.fullmatch(r"(\d+\.\d+)([MGT])", size):
        return f"{math.floor(float(match[1]) * 1024 ** 'MGT'.index(match[2]))}M"
    return size


def minutes(time: str) -> float:
    """Of a time limit in any of sbatch's forms."""
    if not time[0].isdigit():
        return math.inf
    days, dash, clock = time.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    hours, whole, seconds = [*parts, 0, 0][:3] if dash or len(parts) == 3 else [0, *parts, 0][:3]
    return int(days or 0) * 1440 + hours * 60 + whole + seconds / 60 or math.inf  # 0 is no limit
