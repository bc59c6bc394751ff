"""Address jobs at sites with several Slurm clusters. A job of another cluster is named as by sbatch: 7;name."""

import functools
import os
import re
from collections.abc import Mapping, Sequence

from daskslurm.slurm import commands, task


@functools.cache
def local() -> str:
    """Return the cluster that Slurm's commands reach when none is named."""
    if "SLURMD_NODENAME" in os.environ and task.cluster_name():
        return task.cluster_name()
    match = re.search(r"^ClusterName\s*= (\S+)", commands.ask(["scontrol", "show", "config"]), re.MULTILINE)
    return match[1] if match else ""


def current() -> str:
    """Return the cluster of the job that this process is in, as after `salloc -M`."""
    return task.cluster_name() or local()


def options(cluster: str) -> list[str]:
    return [f"--clusters={cluster}"] if cluster and cluster != local() else []


def split(job: str) -> tuple[str, str]:
    """Return the job's id, and its cluster if that is known."""
    job_id, _, cluster = job.partition(";")
    return job_id, cluster or (task.cluster_name() if job_id == task.job_id() else "")


def address(job: str) -> list[str]:
    """Return the arguments that name the job to scancel."""
    job_id, cluster = split(job)
    return [*options(cluster), job_id]


def asked_for(directives: Sequence[str] = (), environ: Mapping[str, str] = os.environ) -> str:
    """Return the clusters that sbatch will send a job to: one name, several with commas, or none."""
    named = [match[1] for word in directives if (match := re.fullmatch(r"(?:-M|--clusters?=)(.+)", word))]
    return named[-1] if named else environ.get("SBATCH_CLUSTERS") or environ.get("SLURM_CLUSTERS", "")
