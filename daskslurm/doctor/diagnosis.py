"""Compare the nodes with each other, and try each mode on them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from daskslurm import text
from daskslurm.errors import DaskSlurmError
from daskslurm.node.facts import NodeFacts
from daskslurm.node.gpus import NVIDIA
from daskslurm.plan import build, describe
from daskslurm.plan.survey import Survey
from daskslurm.settings.options import OPTIONS, Settings


@dataclass(frozen=True)
class Trait:
    """A trait is one row in the table of nodes."""

    label: str
    items: Callable[[NodeFacts], list[str]]
    may_differ: bool = False  # Slurm hands it out unevenly on purpose.

    def of(self, node: NodeFacts) -> tuple[str, ...]:
        return tuple(self.items(node)) or ("none",)


def _gpus(node: NodeFacts) -> list[str]:
    if node.gpu_problem:
        return [f"no answer ({node.gpu_problem})"]
    if node.ungranted_gpus:
        return [f"none of the {len(node.ungranted_gpus)} here"]
    models = Counter(f"{gpu.model} ({text.size(gpu.memory)})" for gpu in node.gpus)
    items = [f"{number} x {model}" for model, number in models.items()]
    if any(gpu.vendor == NVIDIA for gpu in node.gpus):
        items.append("NVLink" if any(gpu.nvlink for gpu in node.gpus) else "no NVLink")
    return items


def _interfaces(node: NodeFacts) -> list[str]:
    external = [one for one in node.interfaces if one.leads_out]
    return sorted({f"{one.name} {one.speed / 1000:g} Gb/s" if one.speed else one.name for one in external})


def _ucx(node: NodeFacts) -> list[str]:
    if "distributed_ucxx" not in node.versions and not node.ucx.libraries:
        return []
    transports = ", ".join(["tcp", "shm", *("verbs" if name == "ib" else name for name in node.ucx.modules)])
    return [f"{node.ucx.version} from {node.ucx.libraries or 'PyPI'} ({transports})".strip()]


def _spill_disk(node: NodeFacts) -> list[str]:
    return [f"{node.disk.path} ({node.disk.filesystem if node.disk.writable else 'not writable'})"]


def _versions(*names: str) -> Callable[[NodeFacts], list[str]]:
    return lambda node: [f"{name} {node.versions[name]}" for name in names if name in node.versions]


TRAITS = (
    Trait("CPUs", lambda node: [str(node.cpus)], may_differ=True),
    Trait("memory", lambda node: [text.size(node.memory)], may_differ=True),
    Trait("GPUs", _gpus),
    Trait("interfaces", _interfaces),
    Trait("RDMA ports", lambda node: [f"{port.name} {port.state} {port.rate:g} Gb/s" for port in node.ports]),
    Trait("UCX", _ucx),
    Trait("memlock", lambda node: ["unlimited" if node.memlock is None else text.size(node.memlock)]),
    Trait("spill disk", _spill_disk),
    Trait("versions", _versions("python", "dask", "distributed", "daskslurm")),
    Trait("RAPIDS", _versions("dask_cuda", "distributed_ucxx", "rmm")),
)


def oddities(nodes: Sequence[NodeFacts]) -> list[str]:
    """Return a line for each way in which some nodes differ from most."""
    found = []
    for trait in TRAITS:
        if trait.may_differ:
            continue
        values = {node.name: trait.of(node) for node in nodes}
        counts = Counter(values.values())
        # In a tie, the better-equipped node is taken for the usual one.
        usual = trait.of(max(nodes, key=lambda node: (counts[values[node.name]], _equipment(node))))
        for hosts, value in text.fold({name: value for name, value in values.items() if value != usual}):
            has = ", ".join(sorted(set(value) - set(usual)) or value)
            lacks = ", ".join(sorted(set(usual) - set(value)) or usual)
            found.append(f"{hosts}: {trait.label}: {has}, where others have {lacks}")
    return found


def _equipment(node: NodeFacts) -> tuple[float, ...]:
    return sum(port.rate for port in node.ports if port.active), len(node.gpus), len(node.interfaces)


def modes(survey: Survey, settings: Settings) -> dict[str, dict[str, object]]:
    """Return, for each mode, whether it would work on these nodes and what it would do."""
    return {mode: _try_to_plan(survey, replace(settings, mode=mode)) for mode in OPTIONS["mode"].kind.choices}


def _try_to_plan(survey: Survey, settings: Settings) -> dict[str, object]:
    if not survey.network:
        return _refused(survey.network_problem)
    if settings.security == "tls" and settings.mode not in ("auto", "tcp"):
        return _refused("UCX would ignore TLS", "use --security auth")
    try:
        plan = build.make_plan(survey.nodes, survey.network, settings)
    except DaskSlurmError as error:
        return _refused(error.cause, error.fix)
    return {"works": True, "detail": describe.headline(plan), "fix": "", "warnings": list(plan.warnings)}


def _refused(cause: str, fix: str = "") -> dict[str, object]:
    return {"works": False, "detail": cause, "fix": fix, "warnings": []}
