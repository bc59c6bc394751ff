"""What the launcher learns of its job from Slurm, for agents that may have no Slurm command."""

from collections.abc import Mapping
from dataclasses import replace

from daskslurm import text
from daskslurm.rundir.records import Request
from daskslurm.slurm import nodes as slurm_nodes
from daskslurm.slurm import task
from daskslurm.slurm.job import SlurmJob
from daskslurm.slurm.nodes import Node


def described(request: Request, job: SlurmJob, nodes: dict[str, Node], environ: Mapping[str, str]) -> Request:
    shares = job.shares
    return replace(
        request,
        nodes=tuple(shares),
        launcher=True,
        job_start=job.start,
        job_end=job.end,
        restarts=job.restarts,
        node_memory={name: share.memory for name, share in shares.items() if share.memory},
        node_gpus={name: share.gpus for name, share in shares.items() if share.gpus is not None},
        node_cpus=_cpus_to_use(job, nodes, environ),
        node_fractions=_fractions(job, nodes, environ),
        nodes_without_gpus=slurm_nodes.without_gpus(nodes),
        job_variables=task.job_variables(environ),
        shell_variables=task.shell_variables(environ),
        warnings=_unused_memory(job, nodes),
    )


def _cpus(job: SlurmJob, nodes: dict[str, Node]) -> dict[str, int]:
    return {name: share.cpus for name, share in job.shares.items() if share.cpus and name in nodes}


def _cpus_to_use(job: SlurmJob, nodes: dict[str, Node], environ: Mapping[str, str]) -> dict[str, int]:
    """Return each node's CPUs to use. Slurm counts all threads of a core, even for a job that wants one of each."""
    threads = 1 if "nomultithread" in environ.get("SLURM_HINT", "") else job.threads_per_core
    if not threads:
        return {}
    return {name: max(1, cpus // nodes[name].cpus_per_core) * threads for name, cpus in _cpus(job, nodes).items()}


def _fractions(job: SlurmJob, nodes: dict[str, Node], environ: Mapping[str, str]) -> dict[str, float]:
    """Return the job's part of each node's CPUs, as its part of the memory where Slurm does not track that."""
    if "SLURM_MEM_PER_NODE" in environ or "SLURM_MEM_PER_CPU" in environ:
        return {}
    shares = job.shares
    return {
        name: min(1, cpus / nodes[name].cpus) for name, cpus in _cpus(job, nodes).items() if not shares[name].memory
    }


def _unused_memory(job: SlurmJob, nodes: dict[str, Node]) -> tuple[str, ...]:
    shares = job.shares
    for name, cpus in _cpus(job, nodes).items():
        node, memory = nodes[name], shares[name].memory
        if memory and cpus >= node.cpus and memory < node.memory / 2:
            held = f"only {text.size(memory)} of the {text.size(node.memory)} of each"
            return (f"the job holds whole nodes, but {held}; pass --mem=0 to sbatch for all of it",)
    return ()
