"""srun lines for steps inside a job, and what srun says when a task ends."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from daskslurm.slurm import clusters, task
from daskslurm.slurm.job import Job

_TASK_ENDED = re.compile(r"srun: error: (\S+): tasks? [\d,-]+: (.+)")
_NODE_FAILED = re.compile(r"srun: error: Node failure on (\S+)")


# Against a partition that binds each task to one core. Where Slurm cannot bind at all, srun remarks on it.
UNBOUND = "--cpu-bind=none"
NEEDLESS_REMARK = "lacks support for cpu binding"


def on_every_node(job: Job, program: Sequence[str], options: Sequence[str], overlap: bool) -> list[str]:
    """One task on each node, holding all that the job has there."""
    argv = ["srun"]
    for group, shares in enumerate(job.components):
        if group:
            argv.append(":")
        argv += _inside(job, group)
        argv += [f"--nodes={len(shares)}", f"--ntasks={len(shares)}", "--ntasks-per-node=1"]
        argv += [*_everything([share.gpus for share in shares.values()], job.gpus[group], overlap), *options, *program]
    return argv


def shell_on(job: Job, node: str, program: Sequence[str]) -> list[str]:
    group = next(group for group, shares in enumerate(job.components) if node in shares)
    argv = ["srun", *_inside(job, group), "--nodes=1", "--ntasks=1", f"--nodelist={node}", "--pty"]
    gpus = job.shares[node].gpus
    return [*argv, *_everything([gpus], gpus or 0, overlap=True), *program]


def variables(job: Job) -> dict[str, str]:
    """For srun. A site's filter tells a step from a new job by the job's id or its partition."""
    ours = {"SLURM_JOB_ID": job.id, "SLURM_JOB_PARTITION": job.partition}
    if len(job.components) > 1:  # or srun would take the step's components out of the job's first
        ours["SLURM_HET_SIZE"] = str(len(job.components))
    # Or one worker that runs out of memory takes every agent with it. Older Slurm would refuse the flag.
    return task.for_steps() | ours | {"SLURM_OOM_KILL_STEP": "0"}


def _inside(job: Job, group: int) -> list[str]:
    options = [*clusters.options(job.cluster), f"--jobid={job.id}"]
    if len(job.components) > 1:
        options.append(f"--het-group={group}")
    return options


def _everything(counts: list[int | None], gpus: int, overlap: bool) -> list[str]:
    """`counts` is each node's GPUs. A step that names no memory has all of the job's, and some sites refuse --mem."""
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
    words: str  # srun's own
    status: int | None = None  # None if it did not exit by itself
    out_of_memory: bool = False


def ended_tasks(line: str) -> tuple[list[str], TaskEnd] | None:
    """The nodes whose task has ended badly, and how."""
    if match := _TASK_ENDED.match(line):
        words = match[2].strip()
        exited = re.fullmatch(r"Exited with exit code (\d+)", words)
        return task.expand(match[1]), TaskEnd(words, int(exited[1]) if exited else None, "Out Of Memory" in words)
    if match := _NODE_FAILED.match(line):
        return task.expand(match[1]), TaskEnd("Node failure")
    return None
