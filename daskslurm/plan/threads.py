"""How many threads the libraries in a worker may start."""

from collections.abc import Iterator, Sequence

from daskslurm.node.facts import THREAD_CAPS, NodeFacts
from daskslurm.plan.model import WorkerShape
from daskslurm.settings.options import Settings


def _room(node: NodeFacts, workers: Sequence[WorkerShape]) -> int:
    return max(1, node.cpus // (sum(worker.threads for worker in workers) or 1))


def _exported(node: NodeFacts, name: str) -> int | None:
    outermost = node.variables.get(name, "").partition(",")[0].strip()  # OpenMP takes one for each level
    return int(outermost) or None if outermost.isdecimal() else None


def caps(node: NodeFacts, workers: Sequence[WorkerShape]) -> dict[str, str]:
    """The CPUs that each of Dask's threads has, or fewer if the user has exported that."""
    room, found = _room(node, workers), {}
    for name in THREAD_CAPS:
        # All but Numba follow OpenMP's variable unless their own is set.
        inherited = None if name == "NUMBA_NUM_THREADS" else _exported(node, "OMP_NUM_THREADS")
        found[name] = str(min(room, _exported(node, name) or inherited or room))
    return found


def warnings(node: NodeFacts, workers: Sequence[WorkerShape], settings: Settings) -> Iterator[str]:
    room, chosen = _room(node, workers), settings.env | settings.worker_env
    for name in THREAD_CAPS:
        if (exported := _exported(node, name) or 0) > room and name not in chosen:
            fix = f"--worker-env {name}={exported} keeps it"
            yield f"{name}={exported} is lowered to {room} in workers, which share the CPUs; {fix}"
