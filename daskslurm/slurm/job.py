"""One job, as the controller describes it."""

import functools
import os
import re
from dataclasses import dataclass

from daskslurm.errors import DaskSlurmError
from daskslurm.slurm import commands, task

SUSPENDED = ("SUSPENDED", "STOPPED")
_NO_LIMIT = ("UNLIMITED", "Partition_Limit")
# Slurm shows these in place of RUNNING, for as long as a signal or a change of size is on its way to the nodes.
_STILL_RUNNING = ("SIGNALING", "RESIZING")
# gpu:2(IDX:0-1) or gpu:a100=2; for GPUs with no device files, gpu(CNT:2) or gpu:a100(CNT:2).
_GPU_COUNT = re.compile(r"(?:^|,)(?:gres[:/])?gpu(?::[^:,(]+)?(?:[:=]|\(CNT:)(\d+)(?!\(CNT)(?=[(),]|$)")


@dataclass(frozen=True)
class Share:
    """What a job holds on one node."""

    memory: int | None = None
    gpus: int = 0


@dataclass(frozen=True)
class Job:
    id: str
    uid: int
    state: str
    reason: str
    submitted: float
    start: float | None
    end: float | None
    preempted: bool
    batch: bool
    restarts: int
    output: str
    status: int  # of the batch script, as a shell would give it
    components: tuple[dict[str, Share], ...]  # several in a heterogeneous job
    resumed: float = 0  # when it was last suspended or resumed

    @property
    def holds_nodes(self) -> bool:
        return self.state in ("CONFIGURING", "RUNNING", *SUSPENDED)

    @property
    def shares(self) -> dict[str, Share]:
        return {node: share for component in self.components for node, share in component.items()}


def describe(job_id: str, deadline: float = commands.DEADLINE) -> Job | None:
    """None if Slurm does not know the job, or has forgotten it."""
    try:
        shown = commands.run(["scontrol", "--details", "show", "job", job_id], deadline).stdout
    except commands.Rejected as error:
        if "Invalid job id" in error.cause:
            return None
        raise
    return parse(job_id, shown)


def parse(job_id: str, shown: str) -> Job | None:
    # Asked for an array's id, scontrol shows all of its tasks.
    wanted = re.compile(rf"JobId={job_id}\s|JobId=\d+ HetJobId={job_id}\s")
    blocks = [block for block in re.split(r"^(?=JobId=)", shown, flags=re.MULTILINE) if wanted.match(block)]
    if not blocks:
        return None
    blocks.sort(key=lambda block: int(_find(r"HetJobOffset=(\d+)", block) or 0))
    first = blocks[0].partition("\n")[2]  # the line above ends in the job's name, which is free text
    start, end = (_find(rf"\b{name}Time=(\d+)\s", first) for name in ("Start", "End"))
    code, _, killer = _find(r"\sExitCode=(\d+:\d+)", first).partition(":")
    state = _find(r"JobState=(\S+)", first)
    preempted = bool(_find(r"\bPreemptTime=(\d+)", first))
    ends = preempted or _find(r"TimeLimit=(\S+)", first) not in _NO_LIMIT  # or Slurm shows a year from now
    return Job(
        id=job_id,
        uid=int(_find(r"UserId=\S*\((\d+)\)", first)),
        state="RUNNING" if state in _STILL_RUNNING else state,
        reason=_find(r"Reason=(\S+)", first),
        submitted=float(_find(r"\bSubmitTime=(\d+)\s", first) or 0),
        start=float(start) if start else None,
        end=float(end) if end and ends else None,
        preempted=preempted,
        batch=_find(r"BatchFlag=(\d+)", first) not in ("", "0"),
        restarts=int(_find(r"Restarts=(\d+)", first) or 0),
        output=_find(r"^\s+StdOut=(.*)$", first),
        status=int(code or 0) or (128 + int(killer) if killer not in ("", "0") else 0),
        components=tuple(map(_shares, blocks)),
        resumed=float(_find(r"\bSuspendTime=(\d+)\s", first) or 0),
    )


def _find(pattern: str, block: str) -> str:
    match = re.search(pattern, block, re.MULTILINE)
    return match[1] if match else ""


def _shares(block: str) -> dict[str, Share]:
    shares = {}
    for nodes, memory, gres in re.findall(r"^\s+Nodes=(\S+) CPU_IDs=\S* Mem=(\d+) GRES=(.*)$", block, re.MULTILINE):
        gpus = sum(int(count) for count in _GPU_COUNT.findall(gres))
        shares.update(dict.fromkeys(task.expand(nodes), Share(int(memory) * task.MIB or None, gpus)))
    return shares


def own(job_id: str) -> Job:
    job = describe(job_id)
    if job is None:
        raise DaskSlurmError(f"Slurm knows no job {job_id}", "see `squeue --me` for your jobs")
    if job.uid != os.getuid():
        raise DaskSlurmError(f"job {job_id} belongs to another user", "see `squeue --me` for your jobs")
    return job


def running(job_id: str) -> Job:
    job = own(job_id)
    if job.state == "PENDING":
        raise DaskSlurmError(f"job {job_id} is still in the queue", "try again once it runs")
    if job.state != "RUNNING":
        raise DaskSlurmError(f"job {job_id} is not running: it is {job.state}", "start a new job")
    return job


@functools.cache
def cluster_name() -> str:
    if name := task.cluster_name():
        return name
    return _find(r"^ClusterName\s*= (\S+)", commands.run(["scontrol", "show", "config"]).stdout)


def cancel(job_id: str) -> None:
    commands.run(["scancel", job_id])


def requeue(job_id: str) -> None:
    commands.run(["scontrol", "requeue", job_id])
