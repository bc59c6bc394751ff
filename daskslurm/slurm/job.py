"""One job, as the controller describes it."""

import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from daskslurm.errors import DaskSlurmError
from daskslurm.slurm import clusters, commands, task

SUSPENDED = ("SUSPENDED", "STOPPED")
_NO_LIMIT = ("UNLIMITED", "Partition_Limit")
# Slurm shows these in place of RUNNING, for as long as a signal or a change of size is on its way to the nodes.
_STILL_RUNNING = ("SIGNALING", "RESIZING")
_ASKED = (
    *("Account", "QOS", "Features", "Reservation", "OverSubscribe", "NumCPUs"),
    *("MinMemoryNode", "MinMemoryCPU", "MemPerTres", "TresPerNode", "TresPerJob", "TresPerTask"),
)
# gpu:2(IDX:0-1) or gpu:a100=2; for GPUs with no device files, gpu(CNT:2) or gpu:a100(CNT:2).
_GPU_COUNT = re.compile(r"(?:^|,)(?:gres[:/])?gpu(?::[^:,(]+)?(?:[:=]|\(CNT:)(\d+)(?!\(CNT)(?=[(),]|$)")


@dataclass(frozen=True)
class Share:
    """What a job holds on one node."""

    memory: int | None = None
    gpus: int | None = 0  # None if Slurm says only how many the job has in all
    cpus: int | None = None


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
    partition: str = ""
    gpus: tuple[int, ...] = ()  # in each component
    threads_per_core: int | None = None  # if the job has asked for fewer than there are
    cluster: str = ""  # if one was named
    asked: dict[str, str] = field(default_factory=dict)  # more of scontrol's fields, where they are set

    @property
    def holds_nodes(self) -> bool:
        return self.state in ("CONFIGURING", "RUNNING", *SUSPENDED)

    @property
    def shares(self) -> dict[str, Share]:
        return {node: share for component in self.components for node, share in component.items()}


@dataclass(frozen=True)
class JobView:
    """A job's clock, in terms that hold on a host whose time differs."""

    length: float
    seconds_left: float | None
    running: bool = True
    preempted: bool = False
    timed_out: bool = False


def view(job_id: str, deadline: float) -> JobView | None:
    """None if Slurm cannot be asked, or is busy."""
    with suppress(DaskSlurmError):
        if seen := describe(job_id, deadline):
            return JobView(
                length=(seen.end or 0) - (seen.start or seen.submitted),
                seconds_left=seen.end - time.time() if seen.end else None,
                running=seen.state == "RUNNING",
                preempted=seen.preempted,
                timed_out=seen.state == "TIMEOUT" or seen.reason == "TimeLimit",
            )
    return None


def describe(job_id: str, deadline: float = commands.DEADLINE, details: bool = False) -> Job | None:
    """None if Slurm does not know the job, or has forgotten it. It asks once."""
    job_id, cluster = clusters.split(job_id)
    options = clusters.options(cluster) + (["--details"] if details else [])
    try:
        shown = commands.run(["scontrol", *options, "show", "job", job_id], deadline).stdout
    except commands.Rejected as error:
        if "Invalid job id" in error.cause:
            return None
        raise
    job = parse(job_id, shown)
    return job and replace(job, cluster=cluster)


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
    components = tuple(map(_shares, blocks))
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
        components=components,
        resumed=float(_find(r"\bSuspendTime=(\d+)\s", first) or 0),
        partition=_find(r"\sPartition=(\S+)", first),
        gpus=tuple(map(_total_gpus, blocks, components)),
        threads_per_core=int(_find(r"ReqB:S:C:T=\S+:(\d+)\s", first) or 0) or None,
        asked={name: value for name in _ASKED if (value := _find(rf"\s{name}=(\S+)", first)) not in ("", "(null)")},
    )


def _find(pattern: str, block: str) -> str:
    match = re.search(pattern, block, re.MULTILINE)
    return match[1] if match else ""


def _shares(block: str) -> dict[str, Share]:
    shares = {}
    pattern = r"^\s+Nodes=(\S+) CPU_IDs=(\S*) Mem=(\d+) GRES=(.*)$"
    for nodes, cpu_ids, memory, gres in re.findall(pattern, block, re.MULTILINE):
        gpus = sum(int(count) for count in _GPU_COUNT.findall(gres))
        cpus = sum(int(last or first) - int(first) + 1 for first, last in re.findall(r"(\d+)(?:-(\d+))?", cpu_ids))
        shares.update(dict.fromkeys(task.expand(nodes), Share(int(memory) * task.MIB or None, gpus, cpus or None)))
    return shares or _shares_as_asked(block)


def _shares_as_asked(block: str) -> dict[str, Share]:
    nodes = task.expand(_find(r"^\s+NodeList=([^(\s]\S*)", block))
    each = _gpus_asked("Node", block)
    return dict.fromkeys(nodes, Share(gpus=each if each or not _gpus_in_all(block) else None))


def _gpus_asked(per: str, block: str) -> int:
    """From gres:gpu, gres/gpu:2, gres:gpu:a100:2 or gres/gpu=2."""
    entries = _find(rf"\bTresPer{per}=(\S+)", block).split(",")
    matches = (re.fullmatch(r"(?:gres[:/])?gpu(?::[^:=]+?)??(?:[:=](\d+))?", entry) for entry in entries)
    return sum(int(match[1] or 1) for match in matches if match)


def _gpus_in_all(block: str) -> int:
    counted = int(_find(r"^\s+(?:Alloc)?TRES=\S*gres/gpu=(\d+)", block) or 0)  # only where a site accounts for them
    tasks = int(_find(r"\bNumTasks=(\d+)", block) or 1)
    return counted or _gpus_asked("Job", block) or _gpus_asked("Task", block) * tasks


def _total_gpus(block: str, shares: dict[str, Share]) -> int:
    return sum(share.gpus or 0 for share in shares.values()) or _gpus_in_all(block)


def _in_detail(job_id: str) -> Job | None:
    try:
        return describe(job_id, details=True)
    except commands.Rejected:  # details need node data, which a site may keep private
        return describe(job_id)


def own(job_id: str) -> Job:
    return _owned(job_id, commands.retried(lambda: describe(job_id)))


def _owned(name: str, job: Job | None) -> Job:
    job_id = clusters.split(name)[0]
    if job is None:
        raise DaskSlurmError(f"Slurm knows no job {job_id}", "see `squeue --me` for your jobs")
    if job.uid != os.getuid():
        raise DaskSlurmError(f"job {job_id} belongs to another user", "see `squeue --me` for your jobs")
    return job


def running(job_id: str, patience: float = 0, on_silence: Callable[[], None] = lambda: None) -> Job:
    """With each node's share, where Slurm tells it."""
    job = _owned(job_id, commands.retried(lambda: _in_detail(job_id), patience, on_silence))
    if job.state == "PENDING":
        raise DaskSlurmError(f"job {job.id} is still in the queue", "try again once it runs")
    if job.state != "RUNNING":
        raise DaskSlurmError(f"job {job.id} is not running: it is {job.state}", "start a new job")
    return job


def batch_script(job: str) -> str:
    job_id, cluster = clusters.split(job)
    return commands.ask(["scontrol", *clusters.options(cluster), "write", "batch_script", job_id, "-"])


def cancel(job: str) -> None:
    commands.ask(["scancel", *clusters.address(job)])


def cancel_all(cluster: str, jobs: Sequence[str]) -> None:
    commands.ask(["scancel", "--quiet", *clusters.options(cluster), *jobs])


def requeue(job: str) -> None:
    job_id, cluster = clusters.split(job)
    commands.run(["scontrol", *clusters.options(cluster), "requeue", job_id])
