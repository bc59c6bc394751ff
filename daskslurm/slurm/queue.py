"""The user's jobs that are queued or running, in one question to the controller."""

import os
from dataclasses import dataclass
from pathlib import Path

from daskslurm.slurm import clusters, commands

_FORMAT = "--format=%i|%A|%T|%D|%S|%e|%l|%V|%r"


@dataclass(frozen=True)
class Entry:
    id: str
    state: str
    nodes: int
    start: float | None  # expected, while the job is pending
    end: float | None
    reason: str
    submitted: float | None = None  # or last requeued

    @property
    def live(self) -> bool:
        return self.state != "COMPLETING"


def _squeue(cluster: str, *options: str) -> list[str]:
    return ["squeue", *clusters.options(cluster), "--noheader", "--all", f"--user={os.getuid()}", *options]


def mine(cluster: str = "", once: bool = False) -> dict[str, Entry]:
    """By each job's own id. `once` is for callers that will ask again anyway."""
    argv = _squeue(cluster, _FORMAT)
    return {entry.id: entry for entry in _parse(commands.run(argv).stdout if once else commands.ask(argv)).values()}


def array_task(name: str, cluster: str) -> Entry | None:
    """Until it starts, a task such as 30_1 has only the id that the rest of its array shares."""
    return _parse(commands.ask(_squeue(cluster, "--array", _FORMAT))).get(name)


def of_script(path: Path, asked_for: str) -> str | None:
    """The job that was submitted from this file, even if it has just ended."""
    shown = commands.ask(_squeue(asked_for, "--states=all", "--Format=JobID:0;,Cluster:0|,Command:0"))
    return next(
        (job for job, _, script in (line.partition("|") for line in shown.splitlines()) if script == str(path)), None
    )


def _parse(shown: str) -> dict[str, Entry]:
    entries = {}
    for line in shown.splitlines():
        if line.count("|") < 8:  # such as a cluster's heading
            continue
        name, job_id, state, nodes, start, end, limit, submitted, reason = line.split("|", 8)
        entries[name] = Entry(
            id=job_id,
            state=state,
            nodes=int(nodes) if nodes.isdigit() else 0,
            start=float(start) if start.isdigit() else None,
            end=float(end) if end.isdigit() and limit != "UNLIMITED" else None,
            reason=reason,
            submitted=float(submitted) if submitted.isdigit() else None,
        )
    return entries
