"""srun lines for steps inside a job, and what srun says when a task ends."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from daskslurm.slurm import task
from daskslurm.slurm.job import Job, Share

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
        argv += [*_everything(shares, overlap), *options, *program]
    return argv


def shell_on(job: Job, node: str, program: Sequence[str]) -> list[str]:
    group = next(group for group, shares in enumerate(job.components) if node in shares)
    argv = ["srun", *_inside(job, group), "--nodes=1", "--ntasks=1", f"--nodelist={node}", "--pty"]
    return [*argv, *_everything({node: job.shares[node]}, overlap=True), *program]


def _inside(job: Job, group: int) -> list[str]:
    options = [f"--jobid={job.id}"]
    if len(job.components) > 1:
        options.append(f"--het-group={group}")
    return options


def _everything(shares: dict[str, Share], overlap: bool) -> list[str]:
    options = ["--whole", "--mem=0", "--gpu-bind=none", "--mpi=none", "--export=ALL"]
    options += ["--kill-on-bad-exit=0", "--wait=0"]
    if overlap:
        options.append("--overlap")
    counts = [share.gpus for share in shares.values()]
    # An overlapping step may spread a total wrongly, so name the count per node where there is one.
    if overlap and len(set(counts)) == 1 and counts[0]:
        return [*options, f"--gpus-per-node={counts[0]}"]
    return [*options, f"--gpus={sum(counts)}"] if any(counts) else options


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
