"""Gather all that a plan needs to know of one node."""

import os
import resource
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from daskslurm.node import cgroup, interfaces, inventory, memory, rdma, software, spill
from daskslurm.node.gpus import Gpu
from daskslurm.node.interfaces import Interface
from daskslurm.node.rdma import Port
from daskslurm.node.software import Ucx
from daskslurm.node.spill import Disk
from daskslurm.settings.options import Settings

THREAD_CAPS = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "BLIS_NUM_THREADS"),
    *("NUMEXPR_NUM_THREADS", "NUMBA_NUM_THREADS"),
)
REPORTED_VARIABLES = (
    *THREAD_CAPS,
    *("UCX_", "UCXPY_", "DASK_UCX__", "DASK_DISTRIBUTED__UCX__", "DASK_RMM__"),
    *("LD_LIBRARY_PATH", "CUDA_DEVICE_ORDER", "PYTHONHASHSEED", "CUDF_SPILL", "MALLOC_", "GLIBC_TUNABLES"),
)
_GPUDIRECT_MODULES = ("nvidia_peermem", "nv_peer_mem", "gdrdrv")


@dataclass(frozen=True)
class GrantedResources:
    """Slurm has given the job these resources on this node. A figure is None where Slurm gives none."""

    cpus: int | None = None
    memory: int | None = None
    gpus: int | None = None
    tasks: int = 1
    most_cpus: int | None = None  # if the job wants fewer threads of each core than it holds
    fraction: float = 1  # of the memory, where Slurm does not track it
    notebook_memory: int = 0  # what the process that asked for the cluster holds, if it runs here


@dataclass(frozen=True)
class NodeFacts:
    name: str
    cpus: int
    memory: int
    grant: GrantedResources = GrantedResources()
    gpus: tuple[Gpu, ...] = ()
    gpu_problem: str = ""
    ungranted_gpus: tuple[Gpu, ...] = ()
    gpus_guessed: bool = False  # Slurm counts the job's GPUs and does not name them, and more are in view
    kernel: str = ""
    kernel_modules: tuple[str, ...] = ()  # of those that GPUDirect may use
    interfaces: tuple[Interface, ...] = ()
    routes: dict[str, str] = field(default_factory=dict)  # the head's address -> ours that leads there
    name_addresses: tuple[str, ...] = ()
    ports: tuple[Port, ...] = ()
    ucx: Ucx = Ucx()
    memlock: int | None = None  # None is unlimited
    disk: Disk = Disk("/tmp")
    versions: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)

    @property
    def granted_gpus(self) -> int:
        return self.grant.gpus or len(self.gpus)

    def worker_variables(self, settings: Settings) -> dict[str, str]:
        """Return the variables that the site and the user give the workers here."""
        return self.variables | settings.env | settings.worker_env


def raise_limits() -> None:
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):
        hard = resource.getrlimit(limit)[1]
        with suppress(ValueError, OSError):
            resource.setrlimit(limit, (hard, hard))


def gather(
    name: str,
    grant: GrantedResources,
    settings: Settings,
    job_variables: Mapping[str, str],
    head_addresses: Iterable[str],
    is_head: bool,
    thorough: bool,
) -> NodeFacts:
    """Return this node's facts. Unless `thorough`, skip the search for a UCX that the settings cannot use."""
    found = inventory.take(settings.device, grant.gpus, os.environ, job_variables)
    may_use_ucx = bool(found.gpus or found.ungranted) if settings.mode == "auto" else settings.mode != "tcp"
    versions = software.find_versions()
    ucx = Ucx()
    if may_use_ucx or thorough:
        cuda = bool(found.gpus or found.ungranted) if settings.device == "gpu" else bool(found.gpus)
        cuda = cuda and settings.device != "gpu-plain"
        ucx = software.find_ucx(settings.ucx_prefix, software.oldest_ucx(versions), cuda)
    memlock = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return NodeFacts(
        name=name,
        cpus=min(_cpus(grant), grant.most_cpus or sys.maxsize),
        memory=int(_memory(grant) * grant.fraction),
        grant=grant,
        gpus=found.gpus,
        gpu_problem=found.problem,
        ungranted_gpus=found.ungranted,
        gpus_guessed=found.guessed,
        kernel=os.uname().release,
        kernel_modules=tuple(name for name in _GPUDIRECT_MODULES if os.path.isdir(f"/sys/module/{name}")),
        interfaces=tuple(interfaces.find_interfaces()),
        routes={address: source for address in head_addresses if (source := interfaces.source_for(address))},
        name_addresses=tuple(interfaces.own_name_addresses()) if is_head and not settings.local else (),
        ports=tuple(rdma.find_ports()),
        ucx=ucx,
        memlock=None if memlock == resource.RLIM_INFINITY or os.geteuid() == 0 else memlock,
        disk=spill.find_disk(settings.local_directory if settings.has_workers else None),
        versions=versions,
        variables={name: value for name, value in os.environ.items() if name.startswith(REPORTED_VARIABLES)},
    )


def _cpus(grant: GrantedResources) -> int:
    allowed = len(os.sched_getaffinity(0))
    if grant.cpus is None:
        return min(allowed, cgroup.cpu_quota() or allowed)
    # A mask of the whole machine means that the site does not bind, and tells nothing.
    return min(allowed, grant.cpus) if allowed < (os.cpu_count() or 0) else grant.cpus


def _memory(grant: GrantedResources) -> int:
    return min(filter(None, (memory.physical(), cgroup.memory_limit(), grant.memory)))
