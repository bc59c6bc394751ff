"""Define what each mode needs of a node, and the Dask config that it gives each role.

No mode maps GPUs to NICs. UCX picks the nearest one itself, once a CUDA context exists.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from daskslurm import text
from daskslurm.errors import DaskSlurmError
from daskslurm.node.facts import NodeFacts
from daskslurm.plan import ucx_variables
from daskslurm.plan.devices import INSTALL_RAPIDS, cuda_workers
from daskslurm.plan.model import Refusal, Role, for_each
from daskslurm.settings.options import Settings

# A worker pins about 116 MB. Below its need UCX hangs or fails; it never falls back to TCP.
LEAST_MEMLOCK = 256 * 2**20
# Management networks offer RoCE too, at up to 25 Gbit/s.
_LEAST_ROCE_RATE = 40
_VERBS_FIX = (
    "load your site's UCX module (1.19 or newer), or install conda-forge's `ucx`, "
    "and put it on PATH or pass --ucx-prefix"
)
CUDA_FIX = "use a UCX built with CUDA (`ucx_info -d` lists cuda_copy), unset UCX_TLS and UCX_MODULES, or use --mode tcp"
# The loader searches these anyway. On LD_LIBRARY_PATH they would hide the site's and the wheels' other libraries.
_SYSTEM_LIBRARIES = re.compile(r"(/usr)?/lib(64|/\w+-linux-gnu)?")


@dataclass(frozen=True)
class Mode:
    name: str
    ucx: bool = True
    transports: tuple[str, ...] = ()  # none leaves the choice to UCX
    rdma: bool = False
    needs_gpu: bool = False

    def check(self, nodes: Sequence[NodeFacts], settings: Settings) -> None:
        if self.needs_gpu and settings.has_workers and not any(cuda_workers(node, settings) for node in nodes):
            fix = "ask Slurm for --gpus-per-node, pass --device gpu, or use --mode tcp"
            error = DaskSlurmError(f"mode {self.name} needs a GPU", fix)
            raise Refusal(dict.fromkeys((node.name for node in nodes), error))
        if self.ucx:
            for_each(nodes, lambda node: self._check_node(node, settings, node is nodes[0]))

    def check_joining(self, nodes: Sequence[NodeFacts], settings: Settings) -> None:
        """Check the nodes of a job that joins. They need no GPU, since CPU workers may join in any mode."""
        if self.ucx:
            for_each(nodes, lambda node: self._check_node(node, settings, is_head=False))

    def _check_node(self, node: NodeFacts, settings: Settings, is_head: bool) -> None:
        if self.rdma and not any(port.active for port in node.ports):
            states = ", ".join(f"{port.name} is {port.state}" for port in node.ports) or "there is no RDMA device"
            fix = "ask Slurm for nodes with InfiniBand or RoCE, or use --mode tcp"
            raise DaskSlurmError(f"no active RDMA port: {states}", fix)
        if "distributed_ucxx" not in node.versions:
            raise DaskSlurmError("distributed-ucxx is not installed", f"{INSTALL_RAPIDS}, or use --mode tcp")
        if settings.ucx_prefix and node.ucx.problem:
            raise DaskSlurmError(node.ucx.problem, "correct --ucx-prefix, or leave it out")
        if self.rdma and not node.ucx.verbs:
            which = f"the UCX in {node.ucx.libraries}" if node.ucx.libraries else "the UCX from PyPI"
            cause = f"{which} is built without verbs" + (f", and {node.ucx.problem}" if node.ucx.problem else "")
            raise DaskSlurmError(cause, _VERBS_FIX)
        if self.rdma and node.memlock is not None and node.memlock < LEAST_MEMLOCK:
            cause = f"the memlock limit is {text.size(node.memlock)}, and RDMA needs {text.size(LEAST_MEMLOCK)}"
            raise DaskSlurmError(cause, "ask your administrators to start slurmd with LimitMEMLOCK=infinity")
        if not cuda_workers(node, settings):
            return
        if node.ucx.libraries and "cuda" not in node.ucx.modules:
            raise DaskSlurmError(f"the UCX in {node.ucx.libraries} is built without CUDA", CUDA_FIX)
        if self.needs_gpu and settings.worker_option.get("rmm_managed_memory"):
            raise DaskSlurmError("NVLink cannot move managed memory", "leave out rmm_managed_memory, or use --mode tcp")
        if is_head and node.gpus[0].exclusive:
            cause = "the GPUs are in exclusive-process mode, and under UCX the scheduler shares one with a worker"
            raise DaskSlurmError(cause, "ask for GPUs in the default compute mode, or use --mode tcp")

    def network(self, node: NodeFacts, interface: str) -> Role:
        """Keep UCX to one interface where it has only TCP, or it would use every network, the slow ones too."""
        may_use_rdma = not self.transports and node.ucx.verbs and any(port.active for port in node.ports)
        if not self.ucx or may_use_rdma or "UCX_NET_DEVICES" in node.variables:
            return Role()
        return Role({"UCX_NET_DEVICES": interface.partition(":")[0]})

    def role(self, node: NodeFacts, settings: Settings, pool: int = 0) -> Role:
        """Only the scheduler may be given a `pool`: every process that starts UCX allocates the one in its config."""
        if not self.ucx:
            return Role()
        # ucxx turns the cache off only after UCX has read its variables. A UCX that does not find CUDA's runtime,
        # as conda-forge's on its own, then takes GPU memory for the host's.
        defaults = {"UCX_WARN_UNUSED_ENV_VARS": "n", "UCX_MEMTYPE_CACHE": "n"}
        if settings.local and node.ucx.version.startswith("1.20"):
            # This release finds no route for TCP on loopback. Shared memory can serve if it reports a peer's death.
            defaults["UCX_MM_ERROR_HANDLING"] = "y"
        if self._needs_blocking_progress(node, settings):
            defaults["UCXPY_PROGRESS_MODE"] = "blocking"
        elif node.worker_variables(settings).get("UCXPY_PROGRESS_MODE", "thread").startswith("thread"):
            # Without these, an idle UCX process spins on most of a core.
            defaults |= {"UCXPY_PROGRESS_MODE": "thread", "UCXPY_ENABLE_PYTHON_FUTURE": "1"}
        env = {name: value for name, value in defaults.items() if name not in node.variables}
        if node.ucx.libraries:
            env["RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY"] = "true"
        cuda = cuda_workers(node, settings)
        config: dict[str, Any] = {f"distributed-ucxx.{name}": True for name in self.transports if cuda}
        config["distributed-ucxx.create-cuda-context"] = cuda
        config["distributed-ucxx.rmm.pool-size"] = pool or None
        return Role(env, config)

    def _needs_blocking_progress(self, node: NodeFacts, settings: Settings) -> bool:
        """With UCX's progress thread, RAFT gives up on any exchange that takes over 10 s."""
        chosen = "UCXPY_PROGRESS_MODE" in node.worker_variables(settings)
        return self.ucx and "raft_dask" in node.versions and cuda_workers(node, settings) and not chosen

    def notes(self, node: NodeFacts, settings: Settings) -> Iterator[str]:
        if self._needs_blocking_progress(node, settings):
            cause = "UCX has no progress thread, since cuML and cuGraph time out with one"
            yield f"{cause}; each GPU worker keeps a core busy, unless you pass --env UCXPY_PROGRESS_MODE=thread"

    def with_libraries(self, node: NodeFacts, role: Role) -> Role:
        """Put the chosen UCX first on the role's library path."""
        if not self.ucx or not node.ucx.libraries or _SYSTEM_LIBRARIES.fullmatch(node.ucx.libraries):
            return role
        search = [node.ucx.libraries, (node.variables | role.env).get("LD_LIBRARY_PATH")]
        return replace(role, env=role.env | {"LD_LIBRARY_PATH": ":".join(filter(None, search))})


MODES = {
    mode.name: mode
    for mode in (
        Mode("tcp", ucx=False),
        Mode("ucx"),
        Mode("nvlink", transports=("tcp", "nvlink"), needs_gpu=True),
        Mode("ib", rdma=True),
    )
}


def choose(nodes: Sequence[NodeFacts], settings: Settings) -> tuple[Mode, str]:
    """Return the mode and, for `auto`, the reason for it."""
    if settings.mode != "auto":
        MODES[settings.mode].check(nodes, settings)
        return MODES[settings.mode], ""
    if settings.security == "tls":
        return MODES["tcp"], "TLS does not cover UCX"
    if not settings.has_workers:
        return MODES["tcp"], "no workers yet"
    if settings.device == "gpu-plain":
        return MODES["tcp"], "plain workers send host memory"
    if without := [node.name for node in nodes if not node.gpus]:
        return MODES["tcp"], "no GPU workers" + (f" on {text.hosts(without)}" if len(without) < len(nodes) else "")
    obstacle = _obstacle(MODES["ib"], nodes, settings)
    if not obstacle and (slow := text.fold(_without_fast_port(nodes, settings))):
        obstacle = ": ".join(slow[0])
    if not obstacle:
        return MODES["ib"], "every node has GPUs and can do RDMA"
    linked = len(nodes) == 1 and sum(gpu.nvlink for gpu in nodes[0].gpus) > 1
    if linked and not _obstacle(MODES["nvlink"], nodes, settings):
        return MODES["nvlink"], "one node with linked GPUs"
    return MODES["tcp"], f"ib is not possible on {obstacle}"


def _without_fast_port(nodes: Sequence[NodeFacts], settings: Settings) -> dict[str, str]:
    found = {}
    for node in nodes:
        ports = ucx_variables.usable_ports(node, settings)
        if not ports:
            found[node.name] = "UCX_NET_DEVICES leaves no active RDMA port"
        elif all(port.link_layer == "Ethernet" and port.rate < _LEAST_ROCE_RATE for port in ports):
            found[node.name] = f"RoCE at {max(port.rate for port in ports):g} Gb/s may be only a management network"
    return found


def _obstacle(mode: Mode, nodes: Sequence[NodeFacts], settings: Settings) -> str:
    try:
        mode.check(nodes, settings)
    except Refusal as refusal:
        return refusal.cause
    return ""
