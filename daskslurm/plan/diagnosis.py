"""What `doctor` concludes from the nodes' facts."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from daskslurm import text
from daskslurm.errors import DaskSlurmError
from daskslurm.node.facts import NodeFacts
from daskslurm.node.gpus import NVIDIA
from daskslurm.plan import build, describe
from daskslurm.plan.network import Network
from daskslurm.settings.options import OPTIONS, Settings


def _gpus(node: NodeFacts) -> str:
    if node.gpu_problem:
        return f"no answer ({node.gpu_problem})"
    if node.ungranted_gpus:
        return f"none of the {len(node.ungranted_gpus)} here"
    kinds = Counter(f"{gpu.model} ({text.size(gpu.memory)})" for gpu in node.gpus)
    linked = "NVLink" if any(gpu.nvlink for gpu in node.gpus) else "no NVLink"
    parts = [f"{number} x {kind}" for kind, number in kinds.items()]
    if any(gpu.vendor == NVIDIA for gpu in node.gpus):
        parts.append(linked)
    return ", ".join(parts) if kinds else "none"


def _interfaces(node: NodeFacts) -> str:
    shown = [
        f"{one.name} {one.speed / 1000:g} Gb/s" if one.speed else one.name for one in node.interfaces if one.leads_out
    ]
    return ", ".join(sorted(set(shown))) or "none"


def _ports(node: NodeFacts) -> str:
    return ", ".join(f"{port.name} {port.state} {port.rate:g} Gb/s" for port in node.ports) or "none"


def _ucx(node: NodeFacts) -> str:
    if "distributed_ucxx" not in node.versions and not node.ucx.libraries:
        return "none"
    transports = ", ".join(["tcp", "shm", *("verbs" if name == "ib" else name for name in node.ucx.modules)])
    return f"{node.ucx.version} from {node.ucx.libraries or 'PyPI'} ({transports})".strip()


def _versions(*names: str) -> Callable[[NodeFacts], str]:
    return lambda node: ", ".join(f"{name} {node.versions[name]}" for name in names if name in node.versions) or "none"


TRAITS: dict[str, Callable[[NodeFacts], str]] = {
    "CPUs": lambda node: str(node.cpus),
    "memory": lambda node: text.size(node.memory),
    "GPUs": _gpus,
    "interfaces": _interfaces,
    "RDMA ports": _ports,
    "UCX": _ucx,
    "memlock": lambda node: "unlimited" if node.memlock is None else text.size(node.memlock),
    "spill disk": lambda node: f"{node.disk.path} ({node.disk.filesystem if node.disk.writable else 'not writable'})",
    "versions": _versions("python", "dask", "distributed", "daskslurm"),
    "RAPIDS": _versions("dask_cuda", "distributed_ucxx", "rmm"),
}


def groups(nodes: Sequence[NodeFacts]) -> dict[str, list[str]]:
    """Each trait's value, for each range of equal nodes."""
    described = {node.name: "\n".join(trait(node) for trait in TRAITS.values()) for node in nodes}
    return {hosts: values.split("\n") for hosts, values in text.fold(described)}


def oddities(nodes: Sequence[NodeFacts]) -> list[str]:
    found = []
    for label, trait in TRAITS.items():
        if label in ("CPUs", "memory"):  # Slurm hands these out unevenly on purpose
            continue
        values = {node.name: trait(node) for node in nodes}
        counts = Counter(values.values())
        # In a tie, the better-equipped node is taken for the usual one.
        usual = trait(max(nodes, key=lambda node: (counts[values[node.name]], _equipment(node))))
        theirs = set(usual.split(", "))
        for hosts, value in text.fold({name: value for name, value in values.items() if value != usual}):
            ours = set(value.split(", "))
            has, lacks = ", ".join(sorted(ours - theirs)) or value, ", ".join(sorted(theirs - ours)) or usual
            found.append(f"{hosts}: {label}: {has}, where others have {lacks}")
    return found


def _equipment(node: NodeFacts) -> tuple[float, ...]:
    return sum(port.rate for port in node.ports if port.active), len(node.gpus), len(node.interfaces)


def modes(
    nodes: Sequence[NodeFacts], network: Network | None, problem: str, settings: Settings
) -> dict[str, dict[str, object]]:
    def verdict(mode: str) -> dict[str, object]:
        if not network:
            return {"works": False, "detail": problem, "fix": "", "warnings": []}
        try:
            if settings.security == "tls" and mode not in ("auto", "tcp"):
                raise DaskSlurmError("UCX would ignore TLS", "use --security auth")
            plan = build.make_plan(nodes, network, replace(settings, mode=mode))
        except DaskSlurmError as refusal:
            return {"works": False, "detail": refusal.cause, "fix": refusal.fix, "warnings": []}
        return {
            "works": True,
            "detail": describe.overview(plan, [], 1)[0],
            "fix": "",
            "warnings": list(plan.warnings),
        }

    return {mode: verdict(mode) for mode in OPTIONS["mode"].kind.choices}
