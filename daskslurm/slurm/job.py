"""Asking Slurm's controller about one job, and cancelling or requeueing it."""

import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from daskslurm.errors import DaskSlurmError
from daskslurm.slurm import clusters, commands, task

# Slurm's other states are RUNNING, CONFIGURING, and those of `_STILL_RUNNING`.
PENDING = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT", "EXPEDITING")
SUSPENDED = ("SUSPENDED", "STOPPED")
ENDED = (
    *("COMPLETING", "STAGE_OUT", "REVOKED", "COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL"),
    *("PREEMPTED", "BOOT_FAIL", "DEADLINE", "OUT_OF_MEMORY"),
)
NO_LIMIT = ("UNLIMITED", "Partition_Limit", "365-00:00:00")  # Backfill gives a year to a job that has no limit.
# Slurm shows these in place of RUNNING, for as long as a signal or a change of size is on its way to the nodes.
_STILL_RUNNING = ("SIGNALING", "RESIZING")
_ACCOUNTING_TIMEOUT = 10.0
_ASKED = (
    *("Account", "QOS", "Features", "Reservation", "OverSubscribe", "Exclusive", "NumCPUs", "TimeLimit"),
    *("Licenses", "WCKey", "Network", "BatchFlag", "Command"),
    *("MinMemoryNode", "MinMemoryCPU", "MemPerTres", "TresPerNode", "TresPerJob", "TresPerTask"),
)
# This matches gpu:2(IDX:0-1) and gpu:a100=2, and for GPUs with no device files, gpu(CNT:2) and gpu:a100(CNT:2).
_GPU_COUNT = re.compile(r"(?:^|,)(?:gres[:/])?gpu(?::[^:,(]+)?(?:[:=]|\(CNT:)(\d+)(?!\(CNT)(?=[(),]|$)")


@dataclass(frozen=True)
class Share:
    """What a job holds on one node."""

    memory: int | None = None
    gpus: int | None = 0  # None if Slurm says only how many the job has in all
    cpus: int | None = None


@dataclass(frozen=True)
class SlurmJob:
    """What Slurm says of a job. squeue tells only the fields up to `seen_at`, and scontrol all the others too."""

    id: str
    state: str
    reason: str = ""
    submitted: float = 0  # or last requeued
    start: float | None = None  # expected, while the job is pending
    end: float | None = None
    nodes: int = 0
    partition: str = ""  # or several, while the job is pending
    seen_at: float = 0  # by the clock of the host that asked
    uid: int = -1
    preempted: bool = False
    restarts: int = 0
    output: str = ""
    status: int = 0  # of the batch script, as a shell would give it
    components: tuple[dict[str, Share], ...] = ()  # several in a heterogeneous job
    resumed: float = 0  # when it was last suspended or resumed
    gpus: tuple[int, ...] = ()  # in each component
    threads_per_core: int | None = None  # if the job has asked for fewer than there are
    cluster: str = ""  # if one was named
    submit_line: str = ""  # Newer releases of Slurm show it.
    asked: dict[str, str] = field(default_factory=dict)  # more of scontrol's fields, where they are set

    @property
    def live(self) -> bool:
        return self.state not in ENDED

    @property
    def holds_nodes(self) -> bool:
        return self.state in ("CONFIGURING", "RUNNING", *SUSPENDED)

    @property
    def timed_out(self) -> bool:
        return self.state == "TIMEOUT" or self.reason == "TimeLimit"

    @property
    def length(self) -> float:
        return (self.end or 0) - (self.start or self.submitted)

    @property
    def seconds_left(self) -> float | None:
        """The time left when Slurm was asked, which also holds on a host whose clock differs."""
        return self.end - self.seen_at if self.end else None

    @property
    def shares(self) -> dict[str, Share]:
        return {node: share for component in self.components for node, share in component.items()}


def try_describe(job_id: str, timeout: float) -> SlurmJob | None:
    """Describe the job, or return None if Slurm cannot be asked or is busy."""
    with suppress(DaskSlurmError):
        return describe(job_id, timeout)
    return None


def describe(job_id: str, timeout: float = commands.TIMEOUT, details: bool = False) -> SlurmJob | None:
    """Ask once about the job. Return None if Slurm does not know it, or has forgotten it."""
    job_id, cluster = clusters.split(job_id)
    options = clusters.options(cluster) + (["--details"] if details else [])
    try:
        shown = commands.run(["scontrol", *options, "show", "job", job_id], timeout).stdout
    except commands.Rejected as error:
        if "Invalid job id" in error.cause:
            return None
        raise
    job = parse(job_id, shown)
    return job and replace(job, cluster=cluster)


def parse(job_id: str, shown: str) -> SlurmJob | None:
    # Asked for an array's id, scontrol shows all of its tasks.
    wanted = re.compile(rf"JobId={job_id}\s|JobId=\d+ HetJobId={job_id}\s")
    blocks = [block for block in re.split(r"^(?=JobId=)", shown, flags=re.MULTILINE) if wanted.match(block)]
    if not blocks:
        return None
    blocks.sort(key=lambda block: int(_find(r"HetJobOffset=(\d+)", block) or 0))
    first = blocks[0].partition("\n")[2]  # The first line ends in the job's name, which is free text.
    start, end = (_find(rf"\b{name}Time=(\d+)\s", first) for name in ("Start", "End"))
    code, _, killer = _find(r"\sExitCode=(\d+:\d+)", first).partition(":")
    state = _find(r"JobState=(\S+)", first)
    preempted = bool(_find(r"\bPreemptTime=(\d+)", first))
    ends = preempted or _find(r"TimeLimit=(\S+)", first) not in NO_LIMIT  # Otherwise Slurm shows a year from now.
    components = tuple(map(_shares, blocks))
    return SlurmJob(
        id=job_id,
        uid=int(_find(r"UserId=\S*\((\d+)\)", first)),
        state="RUNNING" if state in _STILL_RUNNING else state,
        reason=_find(r"Reason=(\S+)", first),
        submitted=float(_find(r"\bSubmitTime=(\d+)\s", first) or 0),
        start=float(start) if start else None,
        end=float(end) if end and ends else None,
        preempted=preempted,
        nodes=sum(map(len, components)),
        seen_at=time.time(),
        restarts=int(_find(r"Restarts=(\d+)", first) or 0),
        submit_line=_find(r"^\s+SubmitLine=(.*)$", first),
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
    """Read the number of GPUs from gres:gpu, gres/gpu:2, gres:gpu:a100:2 or gres/gpu=2."""
    entries = _find(rf"\bTresPer{per}=(\S+)", block).split(",")
    matches = (re.fullmatch(r"(?:gres[:/])?gpu(?::[^:=]+?)??(?:[:=](\d+))?", entry) for entry in entries)
    return sum(int(match[1] or 1) for match in matches if match)


def _gpus_in_all(block: str) -> int:
    counted = int(_find(r"^\s+(?:Alloc)?TRES=\S*gres/gpu=(\d+)", block) or 0)  # Not every site accounts for GPUs.
    tasks = int(_find(r"\bNumTasks=(\d+)", block) or 1)
    return counted or _gpus_asked("Job", block) or _gpus_asked("Task", block) * tasks


def _total_gpus(block: str, shares: dict[str, Share]) -> int:
    return sum(share.gpus or 0 for share in shares.values()) or _gpus_in_all(block)


def _in_detail(job_id: str) -> SlurmJob | None:
    try:
        return describe(job_id, details=True)
    except commands.Rejected:  # The details need node data, which a site may keep private.
        return describe(job_id)


def own(job_id: str) -> SlurmJob:
    return _owned(job_id, commands.retried(lambda: describe(job_id)))


def _owned(name: str, job: SlurmJob | None) -> SlurmJob:
    job_id = clusters.split(name)[0]
    if job is None:
        raise DaskSlurmError(f"Slurm knows no job {job_id}", "see `squeue --me` for your jobs")
    if job.uid != os.getuid():
        raise DaskSlurmError(f"job {job_id} belongs to another user", "see `squeue --me` for your jobs")
    return job


def running(job_id: str, timeout: float = 0, on_silence: Callable[[], None] = lambda: None) -> SlurmJob:
    """Describe a job of this account that runs, with each node's share where Slurm tells it."""
    job = _owned(job_id, commands.retried(lambda: _in_detail(job_id), timeout, on_silence))
    if job.state in PENDING:
        raise DaskSlurmError(f"job {job.id} is still in the queue", "try again once it runs")
    if job.state != "RUNNING":
        raise DaskSlurmError(f"job {job.id} is not running: it is {job.state}", "start a new job")
    return job


def batch_script(job: str) -> str:
    job_id, cluster = clusters.split(job)
    return commands.ask(["scontrol", *clusters.options(cluster), "write", "batch_script", job_id, "-"])


def submit_line(job: SlurmJob) -> str:
    """Return the command line that submitted the job, or nothing if neither the controller nor accounting has it."""
    if job.submit_line:
        return job.submit_line
    argv = ["sacct", *clusters.options(job.cluster), "-XnP", f"--jobs={job.id}", "--format=SubmitLine"]
    with suppress(DaskSlurmError):
        return commands.run(argv, _ACCOUNTING_TIMEOUT).stdout.strip().partition("\n")[0]
    return ""


def cancel(job: str) -> None:
    commands.ask(["scancel", *clusters.address(job)])


def cancel_all(cluster: str, jobs: Sequence[str]) -> None:
    commands.ask(["scancel", "--quiet", *clusters.options(cluster), *jobs])


def requeue(job: str) -> None:
    job_id, cluster = clusters.split(job)
    commands.run(["scontrol", *clusters.options(cluster), "requeue", job_id])
