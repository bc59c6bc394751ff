"""Read what Slurm's variables say of this job and this task."""

import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass

from daskslurm.errors import DaskSlurmError

MIB = 2**20
_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
_SLURMS = ("SLURM_", "SLURMD_", "SRUN_")
_TO_REACH_SLURM = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET")
_OF_THE_NODE = ("SLURMD_NODENAME", "SLURM_CPUS_ON_NODE", "SLURM_TMPDIR")


@dataclass(frozen=True)
class Task:
    """A figure is None where Slurm gives none."""

    node: str
    node_id: int = 0
    local_id: int = 0
    tasks_on_node: int = 1
    cpus: int | None = None
    memory: int | None = None
    gpus: int | None = None


def local_task() -> Task:
    """Return a task that stands for this machine. Inside a job, it is limited to the job's share."""
    name = socket.gethostname().partition(".")[0]
    if "SLURM_CPUS_ON_NODE" not in os.environ:
        return Task(name)
    task = read_task(os.environ)
    return Task(name, cpus=task.cpus, memory=task.memory, gpus=task.gpus)


def read_task(environ: Mapping[str, str] = os.environ) -> Task:
    node = environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
    cpus = _number(environ, "SLURM_CPUS_ON_NODE")
    return Task(
        node=node,
        node_id=_number(environ, "SLURM_NODEID") or 0,
        local_id=_number(environ, "SLURM_LOCALID") or 0,
        tasks_on_node=len(environ.get("SLURM_GTIDS", "0").split(",")),
        cpus=cpus,
        memory=memory(environ, node, cpus),
        gpus=_number(environ, "SLURM_GPUS_ON_NODE") or 0,
    )


def _number(environ: Mapping[str, str], name: str) -> int | None:
    return int(environ[name]) if environ.get(name, "").isdigit() else None


def memory(environ: Mapping[str, str], node: str, cpus: int | None) -> int | None:
    # In a heterogeneous step the plain variables describe the first component, on every node.
    suffix = ""
    for group in range(_number(environ, "SLURM_HET_SIZE") or 0):
        if node in expand(environ.get(f"SLURM_JOB_NODELIST_HET_GROUP_{group}", "")):
            suffix = f"_HET_GROUP_{group}"
    per_node = _number(environ, f"SLURM_MEM_PER_NODE{suffix}")
    per_cpu = _number(environ, f"SLURM_MEM_PER_CPU{suffix}")
    mebibytes = per_node or (per_cpu or 0) * (cpus or 0)
    return mebibytes * MIB if mebibytes else None


def expand(hostlist: str) -> list[str]:
    """Return the hosts sorted by name. That need not be Slurm's order, since roles come from node ids."""
    if "[" not in hostlist:
        return sorted(filter(None, hostlist.split(",")))
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetParseError

    try:
        return list(NodeSet(hostlist, resolver=RESOLVER_NOGROUP))
    except NodeSetParseError:
        raise DaskSlurmError(f"cannot read the host list {hostlist!r}", "write it as node[01-04,07]") from None


def job_id(environ: Mapping[str, str] = os.environ) -> str:
    return environ.get("SLURM_JOB_ID", "")


def array_task(environ: Mapping[str, str] = os.environ) -> str:
    array = environ.get("SLURM_ARRAY_JOB_ID")
    return f"{array}_{environ.get('SLURM_ARRAY_TASK_ID', '')}" if array else ""


def cluster_name(environ: Mapping[str, str] = os.environ) -> str:
    return environ.get("SLURM_CLUSTER_NAME") or environ.get("SLURM_WORKING_CLUSTER", "").partition(":")[0]


def restart_count(environ: Mapping[str, str] = os.environ) -> int:
    return _number(environ, "SLURM_RESTART_COUNT") or 0


def end_time(environ: Mapping[str, str] = os.environ) -> int | None:
    return _number(environ, "SLURM_JOB_END_TIME")


def step_id(environ: Mapping[str, str] = os.environ) -> str:
    return environ.get("SLURM_STEP_ID", "")


def step_name(environ: Mapping[str, str] = os.environ) -> str:
    """Return a name that is the same in every task of a step, and in no other step of the job."""
    return f"{restart_count(environ)}.{environ['SLURM_STEP_ID']}"


def step_nodes(environ: Mapping[str, str] = os.environ) -> list[str]:
    return expand(environ["SLURM_STEP_NODELIST"])


def job_nodes(environ: Mapping[str, str] = os.environ) -> list[str]:
    return expand(environ.get("SLURM_JOB_NODELIST", ""))


def job_cpus(environ: Mapping[str, str] = os.environ) -> int | None:
    """Return all the CPUs of the job, or None unless this step spans all of its nodes."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    if sum(int(times or 1) for _, times in runs) != _number(environ, "SLURM_STEP_NUM_NODES"):
        return None
    return sum(int(cpus) * int(times or 1) for cpus, times in runs)


def job_variables(environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return the variables that describe the job and not a step. Commands read them, and srun does not set them all."""
    kept = ("SLURM_ARRAY_", "SLURM_JOB_", "SLURM_SUBMIT_", "SLURM_RESTART_COUNT", "SLURM_CLUSTER_NAME")
    # Unless Slurm has named GPUs for the job, it was the user who did.
    users = () if {"SLURM_JOB_GPUS", "SLURM_STEP_GPUS"} & environ.keys() else _GPU_VARIABLES
    return {name: value for name, value in environ.items() if name.startswith(kept) or name in users}


def without_job(environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Drop the job's variables, which srun and sbatch would take as options, some of them fatal."""
    inherited = (*_SLURMS, *_GPU_VARIABLES)
    return {name: value for name, value in environ.items() if name in _TO_REACH_SLURM or not name.startswith(inherited)}


def for_steps(environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    return without_job(environ) | {name: environ[name] for name in ("SLURM_NETWORK", "SLURM_TMPDIR") if name in environ}


def shell_variables(environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return a batch script's Slurm variables, without those for reaching Slurm, one of which is secret."""
    return {name: value for name, value in environ.items() if name.startswith(_SLURMS) and name not in _TO_REACH_SLURM}


def as_in_shell(environ: Mapping[str, str], shell: Mapping[str, str]) -> dict[str, str]:
    """Return a task's variables, with its step's replaced by the `shell_variables` of the shell that started it."""
    of_the_step = shell_variables(environ)
    others = {name: value for name, value in environ.items() if name not in of_the_step}
    return others | dict(shell) | {name: environ[name] for name in _OF_THE_NODE if name in environ}


def submit_host(environ: Mapping[str, str] = os.environ) -> str:
    return environ.get("SLURM_SUBMIT_HOST", "")
