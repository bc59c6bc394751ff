"""The user's jobs that are queued or running, in one question to the controller."""

import os
from dataclasses import dataclass

from daskslurm.slurm import commands


@dataclass(frozen=True)
class Entry:
    id: str
    state: str
    nodes: int
    start: float | None  # expected, while the job is pending
    end: float | None
    reason: str

    @property
    def live(self) -> bool:
        return self.state != "COMPLETING"


def mine() -> dict[str, Entry]:
    argv = ["squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%A|%T|%D|%S|%e|%l|%r"]
    entries = {}
    for line in commands.run(argv).stdout.splitlines():
        if line.count("|") < 6:  # such as the heading that SLURM_CLUSTERS adds
            continue
        job_id, state, nodes, start, end, limit, reason = line.split("|", 6)
        entries[job_id] = Entry(
            id=job_id,
            state=state,
            nodes=int(nodes) if nodes.isdigit() else 0,
            start=float(start) if start.isdigit() else None,
            end=float(end) if end.isdigit() and limit != "UNLIMITED" else None,
            reason=reason,
        )
    return entries
