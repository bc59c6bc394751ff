"""The modes: what each needs of a node, and the Dask config that it gives each role.

No mode maps GPUs to NICs. UCX picks the nearest one itself, once a CUDA context exists.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from daskslurm import text
from daskslurm.errors import DaskSlurmError
from daskslurm.node.facts import NodeFacts
from daskslurm.plan.model import Refusal, Role, for_each
from daskslurm.settings.options import Settings

# A worker pins about 116 MB. Below its need UCX hangs or fails; it never falls back to TCP.
LEAST_MEMLOCK = 256 * 2**20
INSTALL_RAPIDS = "install daskslurm[cu12] or daskslurm[cu13]"
_VERBS_FIX = (
    "load your site's UCX module (1.19 or newer), or install conda-forge's `ucx`, "
    "and put it on PATH or pass --ucx-prefix"
)
# Without the first two, an idle UCX process spins on most of a core.
_UCX_ENV = {
    "UCXPY_PROGRESS_MODE": "thread",
    "UCXPY_ENABLE_PYTHON_FUTURE": "1",
    "UCX_WARN_UNUSED_ENV_VARS": "n",
}


@dataclass(frozen=True)
class Mode:
    name: str
    ucx: bool = True
    transports: tuple[str, ...] = ()  # none leaves the choice to UCX
    rdma: bool = False
    needs_gpu: bool = False

    def check(self, nodes: Sequence[NodeFacts], settings: Settings) -> None:
        if self.needs_gpu and not any(node.gpus for node in nodes):
            error = DaskSlurmError(f"mode {self.name} needs a GPU", "ask Slurm for --gpus-per-node, or use --mode tcp")
            raise Refusal(dict.fromkeys((node.name for node in nodes), error))
        if self.ucx:
            for_each(nodes, lambda node: self._check_node(node, settings, node is nodes[0]))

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
        if is_head and node.gpus and node.gpus[0].exclusive:
            cause = "the GPUs are in exclusive-process mode, and under UCX the scheduler shares one with a worker"
            raise DaskSlurmError(cause, "ask for GPUs in the default compute mode, or use --mode tcp")

    def network(self, node: NodeFacts, interface: str) -> Role:
        """Where UCX has only TCP between nodes, it would spread it over every network, the slow ones too."""
        may_use_rdma = not self.transports and node.ucx.verbs and any(port.active for port in node.ports)
        if not self.ucx or may_use_rdma or "UCX_NET_DEVICES" in node.variables:
            return Role()
        return Role({"UCX_NET_DEVICES": interface.partition(":")[0]})

    def scheduler(self, node: NodeFacts, pool: int) -> Role:
        visible = node.gpus[0].id if self.ucx and node.gpus else ""
        role = self._role(node, pool)
        return Role(role.env | ({"CUDA_VISIBLE_DEVICES": visible} if node.gpus else {}), role.config)

    def worker(self, node: NodeFacts) -> Role:
        # A pool in the config would be allocated by every process that starts UCX, on its first GPU.
        return self._role(node, pool=0)

    def command(self, node: NodeFacts) -> Role:
        return self._role(node, pool=0)

    def _role(self, node: NodeFacts, pool: int) -> Role:
        # NVML, and so Slurm and dask-cuda, number GPUs by bus; CUDA by default puts the fastest first.
        defaults = ({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if node.gpus else {}) | (_UCX_ENV if self.ucx else {})
        env = {name: value for name, value in defaults.items() if name not in node.variables}
        if not self.ucx:
            return Role(env)
        if node.ucx.libraries:
            search = [node.ucx.libraries, node.variables.get("LD_LIBRARY_PATH")]
            env["LD_LIBRARY_PATH"] = ":".join(filter(None, search))
            env["RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY"] = "true"
        config: dict[str, Any] = {f"distributed-ucxx.{name}": True for name in self.transports if node.gpus}
        config["distributed-ucxx.create-cuda-context"] = bool(node.gpus)
        config["distributed-ucxx.rmm.pool-size"] = pool or None
        return Role(env, config)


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
    """The mode, and for `auto` the reason."""
    if settings.mode != "auto":
        MODES[settings.mode].check(nodes, settings)
        return MODES[settings.mode], ""
    if settings.security == "tls":
        return MODES["tcp"], "TLS does not cover UCX"
    if without := [node.name for node in nodes if not node.gpus]:
        return MODES["tcp"], "no GPU workers" + (f" on {text.hosts(without)}" if len(without) < len(nodes) else "")
    if not (obstacle := _obstacle(MODES["ib"], nodes, settings)):
        return MODES["ib"], "every node has GPUs and can do RDMA"
    linked = len(nodes) == 1 and sum(gpu.nvlink for gpu in nodes[0].gpus) > 1
    if linked and not _obstacle(MODES["nvlink"], nodes, settings):
        return MODES["nvlink"], "one node with linked GPUs"
    return MODES["tcp"], f"ib is not possible on {obstacle}"


def _obstacle(mode: Mode, nodes: Sequence[NodeFacts], settings: Settings) -> str:
    try:
        mode.check(nodes, settings)
    except Refusal as refusal:
        return refusal.cause
    return ""
