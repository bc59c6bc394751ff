"""Build srun's command lines for steps inside a job, and parse what srun says when a task ends."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from daskslurm.slurm import clusters, task
from daskslurm.slurm.job import SlurmJob

_TASK_ENDED = re.compile(r"srun: error: (\S+): tasks? [\d,-]+: (.+)")
_NODE_FAILED = re.compile(r"srun: error: Node failure on (\S+)")


# A partition may bind each task to one core. Where Slurm cannot bind at all, srun remarks on this flag.
UNBOUND = "--cpu-bind=none"
NEEDLESS_REMARK = "lacks support for cpu binding"


def on_every_node(job: SlurmJob, program: Sequence[str], options: Sequence[str], overlap: bool) -> list[str]:
    """Return the srun line for one task on each node, which holds all that the job has there."""
    argv = ["srun"]
    for group, shares in enumerate(job.components):
        if group:
            argv.append(":")
        argv += _job_options(job, group)
        argv += [f"--nodes={len(shares)}", f"--ntasks={len(shares)}", "--ntasks-per-node=1"]
        argv += [
            *_whole_job_options([share.gpus for share in shares.values()], job.gpus[group], overlap),
            *options,
            *program,
        ]
    return argv


def shell_on(job: SlurmJob, node: str, program: Sequence[str]) -> list[str]:
    group = next(group for group, shares in enumerate(job.components) if node in shares)
    argv = ["srun", *_job_options(job, group), "--nodes=1", "--ntasks=1", f"--nodelist={node}", "--pty"]
    gpus = job.shares[node].gpus
    return [*argv, *_whole_job_options([gpus], gpus or 0, overlap=True), *program]


def variables(job: SlurmJob) -> dict[str, str]:
    """Return srun's environment. A site's filter tells a step from a new job by the job's id or its partition."""
    ours = {"SLURM_JOB_ID": job.id, "SLURM_JOB_PARTITION": job.partition}
    if len(job.components) > 1:  # Without this, srun takes the step's components out of the job's first.
        ours["SLURM_HET_SIZE"] = str(len(job.components))
    # With OOMKillStep, one worker that runs out of memory would end every agent. Older Slurm refuses the flag.
    return task.for_steps() | ours | {"SLURM_OOM_KILL_STEP": "0"}


def _job_options(job: SlurmJob, group: int) -> list[str]:
    options = [*clusters.options(job.cluster), f"--jobid={job.id}"]
    if len(job.components) > 1:
        options.append(f"--het-group={group}")
    return options


def _whole_job_options(counts: list[int | None], gpus: int, overlap: bool) -> list[str]:
    """Return the options for a step that holds all of the job. `counts` has each node's GPUs.

    A step that names no memory has all of the job's, and some sites refuse --mem.
    """
    options = ["--whole", "--gpu-bind=none", "--mpi=none", "--export=ALL"]
    options += ["--kill-on-bad-exit=0", "--wait=0"]
    if overlap:
        options.append("--overlap")
    # An overlapping step may spread a total wrongly, so name the count per node where there is one.
    if overlap and len(set(counts)) == 1 and counts[0]:
        return [*options, f"--gpus-per-node={counts[0]}"]
    return [*options, f"--gpus={gpus}"] if gpus else options


@dataclass(frozen=True)
class TaskEnd:
    words: str  # srun's own message
    status: int | None = None  # None if it did not exit by itself
    out_of_memory: bool = False


def ended_tasks(line: str) -> tuple[list[str], TaskEnd] | None:
    """Return the nodes whose task has ended badly and how, or None for any other line."""
    if match := _TASK_ENDED.match(line):
        words = match[2].strip()
        exited = re.fullmatch(r"Exited with exit code (\d+)", words)
        return task.expand(match[1]), TaskEnd(words, int(exited[1]) if exited else None, "Out Of Memory" in words)
    if match := _NODE_FAILED.match(line):
        return task.expand(match[1]), TaskEnd("Node failure")
    return None
