"""What to ask of sbatch for a node like one of a running job's."""

import math
import re
from typing import Any

from daskslurm.slurm.job import NO_LIMIT, Share, SlurmJob

_AS_THEY_ARE = {"Account": "account", "QOS": "qos", "Features": "constraint", "Reservation": "reservation"}
_OTHER_OPTIONS = {"Licenses": "licenses", "WCKey": "wckey", "Network": "network"}


def of(job: SlurmJob, node: str) -> dict[str, Any]:
    """Return the options of `submit` that ask for a node like this one."""
    asked, share = job.asked, job.shares.get(node) or Share()
    nodes = len(job.components[0]) or 1
    shape: dict[str, Any] = {option: asked.get(name) for name, option in _AS_THEY_ARE.items()}
    shape |= {"partition": job.partition, "clusters": job.cluster or None}
    if asked.get("TimeLimit") == "UNLIMITED" or asked.get("TimeLimit") not in (None, *NO_LIMIT):
        shape["time"] = asked["TimeLimit"]
    others = [f"--{option}={asked[name].lstrip('*')}" for name, option in _OTHER_OPTIONS.items() if name in asked]
    sharing = _exclusive(asked)
    if sharing == "NODE":
        shape["exclusive"] = True
    else:
        shape["cpus_per_task"] = str(share.cpus or max(1, int(asked.get("NumCPUs", "1")) // nodes))
        others += [f"--exclusive={sharing.lower()}"] if sharing in ("USER", "MCS", "TOPO") else []
    shape |= {"sbatch_arg": tuple(others), "gres": ",".join(_gres(job, share, nodes)) or None}
    if per_gpu := re.search(r"gpu[:=](\d+)", asked.get("MemPerTres", "")):
        shape["mem_per_gpu"] = per_gpu[1]
    elif "MinMemoryCPU" in asked:
        shape["mem_per_cpu"] = _in_whole_units(asked["MinMemoryCPU"])
    elif asked.get("MinMemoryNode", "0") != "0" or share.memory:  # Slurm also shows 0 if memory is untracked.
        shape["mem"] = _in_whole_units(asked.get("MinMemoryNode", "0"))
    return shape


def _exclusive(asked: dict[str, str]) -> str:
    """Return what the job keeps to itself. Before Slurm had `Exclusive`, `OverSubscribe=NO` meant the whole node."""
    if "Exclusive" in asked:
        return asked["Exclusive"]
    return "NODE" if asked.get("OverSubscribe") == "NO" else asked.get("OverSubscribe", "")


def _gres(job: SlurmJob, share: Share, nodes: int) -> list[str]:
    """Return the generic resources of one node. Slurm writes each as gres:nic:1, gres/nic:1 or gres/nic=1."""
    entries = re.findall(r"(?:^|,)gres[:/]([^,]+)", job.asked.get("TresPerNode", ""))
    gres = [entry.replace("=", ":") for entry in entries if not re.match(r"gpu($|[:=])", entry)]
    if gpus := math.ceil(job.gpus[0] / nodes) if share.gpus is None else share.gpus:
        kinds = ",".join(job.asked.get(f"TresPer{what}", "") for what in ("Node", "Job", "Task"))
        model = re.search(r"gpu:([^:=,]*[^\d:=,][^:=,]*)", kinds)
        gres.insert(0, f"gpu:{model[1]}:{gpus}" if model else f"gpu:{gpus}")
    return gres


def _in_whole_units(size: str) -> str:
    """Convert a size such as 1.50G, which scontrol shows and sbatch does not take."""
    if match := re.fullmatch(r"(\d+\.\d+)([MGT])", size):
        return f"{math.floor(float(match[1]) * 1024 ** 'MGT'.index(match[2]))}M"
    return size


def minutes(time: str) -> float:
    """Convert a time limit in any of sbatch's forms to minutes. UNLIMITED and 0 are infinite."""
    if not time[0].isdigit():
        return math.inf
    days, has_days, clock = time.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    # The first number is hours in D-H, D-H:M and H:M:S. It is minutes in M and M:S.
    units = (60, 1, 1 / 60) if has_days or len(parts) == 3 else (1, 1 / 60)
    total = int(days or 0) * 24 * 60 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return total or math.inf
