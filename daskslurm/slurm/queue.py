"""The user's jobs that are queued or running, in one question to the controller."""

import os
import re
import time
from pathlib import Path

from daskslurm.slurm import clusters, commands
from daskslurm.slurm.job import NO_LIMIT, SlurmJob

_FORMAT = "--format=%i|%A|%T|%D|%S|%e|%l|%V|%P|%r"


def _squeue(cluster: str, *options: str) -> list[str]:
    return ["squeue", *clusters.options(cluster), "--noheader", "--all", f"--user={os.getuid()}", *options]


def mine(cluster: str = "", once: bool = False) -> dict[str, SlurmJob]:
    """Return this account's jobs by their own ids. With `once`, a busy controller is not asked again."""
    argv = _squeue(cluster, _FORMAT)
    return {entry.id: entry for entry in _parse(commands.run(argv).stdout if once else commands.ask(argv)).values()}


def array_task(name: str, cluster: str) -> SlurmJob | None:
    """Find a task such as 30_1. Until it starts, it has only the id that the rest of its array shares."""
    return _parse(commands.ask(_squeue(cluster, "--array", _FORMAT))).get(name)


def steps(job_id: str, cluster: str) -> set[str]:
    """Return the numbers of the job's running steps. squeue shows them as 12.0, 12_1.0, 12+0.0 or 12.0+1."""
    shown = commands.ask(_squeue(cluster, "--steps", f"--jobs={job_id}", "--format=%i"))
    return set(re.findall(r"\.(\d+)", shown))


def of_script(path: Path, asked_for: str) -> str | None:
    """Return the job that was submitted from this file, even if it has just ended."""
    shown = commands.ask(_squeue(asked_for, "--states=all", "--Format=JobID:0;,Cluster:0|,Command:0"))
    return next(
        (job for job, _, script in (line.partition("|") for line in shown.splitlines()) if script == str(path)), None
    )


def _parse(shown: str) -> dict[str, SlurmJob]:
    entries = {}
    for line in shown.splitlines():
        if line.count("|") < 9:  # It may be a cluster's heading.
            continue
        name, job_id, state, nodes, start, end, limit, submitted, partition, reason = line.split("|", 9)
        entries[name] = SlurmJob(
            id=job_id,
            state=state,
            nodes=int(nodes) if nodes.isdigit() else 0,
            start=float(start) if start.isdigit() else None,
            end=float(end) if end.isdigit() and limit not in NO_LIMIT else None,
            reason=reason,
            partition=partition,
            seen_at=time.time(),
            submitted=float(submitted) if submitted.isdigit() else 0,
        )
    return entries
