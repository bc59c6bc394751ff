"""Limit the threads that libraries start in a worker, and explain the limit that netCDF4 forces."""

from collections.abc import Iterator, Sequence

from daskslurm.node.facts import THREAD_CAPS, NodeFacts
from daskslurm.plan.model import WorkerShape
from daskslurm.settings.options import Settings


def _cpus_per_thread(node: NodeFacts, workers: Sequence[WorkerShape]) -> int:
    return max(1, node.cpus // (sum(worker.threads for worker in workers) or 1))


def _exported(node: NodeFacts, name: str) -> int:
    """Return the number of threads that the variable asks for, or 0."""
    outermost = node.variables.get(name, "").partition(",")[0].strip()  # OpenMP takes a number for each level.
    return int(outermost) if outermost.isdecimal() else 0


def caps(node: NodeFacts, workers: Sequence[WorkerShape], settings: Settings) -> dict[str, str]:
    """Return the variables that limit libraries to one Dask thread's CPUs, or to the user's lower limit."""
    if settings.is_jobqueue:  # As under Dask's own nanny, the default is 1. With nanny=False it is all CPUs.
        unset = [name for name in THREAD_CAPS if name not in node.variables and name != "NUMBA_NUM_THREADS"]
        return dict.fromkeys(
            unset, str(node.cpus) if settings.worker_set.get("distributed.worker.daemon") is False else "1"
        )
    cpus = _cpus_per_thread(node, workers)
    found = {}
    for name in THREAD_CAPS:
        # All but Numba follow OpenMP's variable unless their own is set.
        inherited = 0 if name == "NUMBA_NUM_THREADS" else _exported(node, "OMP_NUM_THREADS")
        found[name] = str(min(cpus, _exported(node, name) or inherited or cpus))
    return found


def notes(node: NodeFacts, settings: Settings) -> Iterator[str]:
    chosen = settings.threads_per_worker or settings.workers_per_node or "nthreads" in settings.worker_option
    if "netCDF4" in node.versions and settings.has_workers and not (chosen or node.gpus):
        fix = "if your tasks do not use it, --threads-per-worker gives more"
        yield f"each worker has one thread, since netCDF4 is installed and crashes in several; {fix}"


def _way_to_one_thread(workers: Sequence[WorkerShape], settings: Settings) -> str | None:
    """Return how to get one thread a worker. It is None if they have one, or if --threads-per-worker gave more."""
    if "nthreads" in settings.worker_option and workers:
        in_jobqueue = "make processes equal to cores, and leave --nthreads out of worker_extra_args"
        fix = in_jobqueue if settings.is_jobqueue else "leave out --worker-option nthreads"
        return fix if settings.worker_option["nthreads"] != 1 else None
    if not settings.threads_per_worker and any(worker.threads > 1 for worker in workers):
        return "leave out --workers-per-node"
    return None


def warnings(node: NodeFacts, workers: Sequence[WorkerShape], settings: Settings) -> Iterator[str]:
    if "netCDF4" in node.versions and (fix := _way_to_one_thread(workers, settings)):
        yield f"netCDF4 crashes a worker of several threads; if your tasks use it, {fix}"
    cpus = _cpus_per_thread(node, workers)
    chosen = settings.env | settings.worker_env
    for name in THREAD_CAPS:
        if (exported := _exported(node, name)) > cpus and name not in chosen and not settings.is_jobqueue:
            fix = f"--worker-env {name}={exported} keeps it"
            yield f"{name}={exported} is lowered to {cpus} in workers, which share the CPUs; {fix}"
