"""Following a job from outside it: often through the file system, and rarely through the controller."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from daskslurm import text
from daskslurm.errors import DaskSlurmError, Status, UsageError
from daskslurm.jobs import control, lookup
from daskslurm.jobs.lookup import JobStatus
from daskslurm.protocol.hellos import Down, Ping
from daskslurm.protocol.session import longest_silence
from daskslurm.report import failures, tails
from daskslurm.rundir import paths, store
from daskslurm.rundir.records import Outcome, Phase, Progress, Ready, Request
from daskslurm.slurm import clusters, commands, queue
from daskslurm.slurm import job as slurm_job

_STOP_DEADLINE = 60.0


def follow(first: JobStatus) -> Iterator[JobStatus]:
    """Endless: callers bring the deadline, or stop when the job does."""
    if not paths.is_job_id(first.job.id):  # a task of an array, which has no id of its own until it starts
        for pause in store.pauses(first=0.5, longest=15):
            yield first
            time.sleep(pause)
            if paths.is_job_id((first := lookup.find(first.job.full_id)).job.id):
                break
    job, entry, run = first.job, first.entry, first.job.latest_run()
    questions = store.pauses(first=0.5, longest=15)
    next_question, first_failure = time.monotonic() + next(questions), None
    yield first
    for pause in store.pauses(first=0.05, longest=0.5):
        time.sleep(pause)
        earlier, run = run, job.latest_run()
        if lookup.asks_slurm(job) and (time.monotonic() > next_question or run != earlier):
            try:
                entry, first_failure = queue.mine(job.cluster, once=True).get(job.id), None
            except DaskSlurmError as error:
                first_failure = first_failure or time.monotonic()
                if time.monotonic() - first_failure > commands.PATIENCE:
                    if not (run and (run.read(Outcome) or control.ask(run, Ping))):
                        raise commands.NoAnswer(error.cause, error.fix) from None
                    first_failure = None
            next_question = time.monotonic() + next(questions)
        yield lookup.status_of(job, entry)


def describe(now: JobStatus) -> str:
    if now.state == lookup.PENDING and now.entry:
        start = now.entry.start
        expected = f", expected to start at {time.strftime('%a %H:%M', time.localtime(start))}" if start else ""
        reason = "" if now.entry.reason == "None" else f" ({now.entry.reason})"
        return f"in the queue{reason}{expected}"
    if now.state == lookup.SUSPENDED:
        return "suspended by Slurm"
    if _is_booting(now):
        return "its nodes are booting"
    if not (progress := now.run.read(Progress) if now.run else None):
        return "starting"
    workers = f", {progress.workers} of {progress.expected_workers} workers" if progress.expected_workers else ""
    return f"{progress.phase}: {progress.nodes} of {progress.expected_nodes} nodes{workers}"


def _is_booting(now: JobStatus) -> bool:
    return bool(now.entry and now.entry.state == "CONFIGURING" and not now.run)


def why_gone(now: JobStatus) -> DaskSlurmError:
    if now.problem:
        return now.problem
    if now.run and now.outcome:
        return failures.as_error(now.outcome, now.run)
    job = commands.retried(lambda: slurm_job.describe(now.job.full_id)) if lookup.asks_slurm(now.job) else None
    cause = f"job {now.job.id} has ended" + (f" ({job.state})" if job else "")
    cause += ", and its cluster was killed" if now.run else " without starting a cluster"
    output = now.run.launcher_output if now.run and now.run.launcher_output.exists() else job and job.output
    if not (output and (last := tails.of_file(Path(output)))):
        return DaskSlurmError(cause, "start a new one")
    return DaskSlurmError(f"{cause}; its last line is: {last[-1]}", f"see {text.path(output)}")


def until_ready(
    first: JobStatus, timeout: float, show: Callable[[str], None] = lambda _: None
) -> tuple[JobStatus, Ready]:
    give_up = time.monotonic() + timeout
    for now in follow(first):
        # The scheduler file comes a moment after the record, and callers pass it straight to a client.
        if (
            now.state == lookup.RUNNING
            and now.run
            and now.ready
            and (now.run.read(Progress) or Progress("")).phase == Phase.RUNNING
        ):
            store.listing(Path(now.ready.scheduler_file).parent)
            return now, now.ready
        if now.part_of:
            raise UsageError(f"job {now.job.id} is only a part of a cluster", f"name job {now.part_of}")
        if not now.live:
            raise why_gone(now)
        show(describe(now))
        if time.monotonic() > give_up:
            break
    cause = f"job {now.job.id} was not ready within {text.duration(timeout)}: {describe(now)}"
    raise DaskSlurmError(cause, "allow a longer time-out", Status.NOT_READY)


def goes_on(now: JobStatus) -> bool:
    """Is it live, and not about to end? One that is stopping is waited for, so that another can take its place."""
    answer = control.ask(now.run, Ping) if now.run and now.state == lookup.RUNNING else None
    give_up = time.monotonic() + _STOP_DEADLINE
    for later in follow(now):
        if not (later.live and answer and answer.stopping) or time.monotonic() > give_up:
            break
    return later.live


def scancel_line(job: paths.JobDirectory) -> str:
    return " ".join(["scancel", *(clusters.address(job.full_id) if lookup.asks_slurm(job) else [job.id])])


def give_up_on(job: paths.JobDirectory, error: DaskSlurmError) -> DaskSlurmError:
    """A job that its submitter has lost track of must not run on unseen."""
    try:
        slurm_job.cancel(job.full_id)
    except DaskSlurmError:
        return DaskSlurmError(f"lost track of job {job.id}: {error.cause}", f"`{scancel_line(job)}` ends it")
    return DaskSlurmError(f"lost track of job {job.id}, and cancelled it: {error.cause}", "submit it again")


def stop(now: JobStatus) -> str:
    """Stop a live cluster, and say what was done."""
    job = now.job
    if now.state == lookup.PENDING:
        slurm_job.cancel(job.full_id)
        return f"job {job.id} was still in the queue, and is cancelled"
    if _is_booting(now):
        slurm_job.cancel(job.full_id)
        return f"job {job.id} was still waiting for its nodes to boot, and is cancelled"
    if now.state == lookup.SUSPENDED:
        raise DaskSlurmError(
            f"job {job.id} is suspended, so its cluster cannot stop", f"`{scancel_line(job)}` ends the job"
        )
    request = now.run.read(Request) if now.run else None
    outage = longest_silence(request.settings["node_timeout"]) if request else 0  # the head waits for such a node
    give_up, asked = time.monotonic() + _STOP_DEADLINE + outage, False
    for now in follow(now):  # noqa: B020
        if not now.live:
            return f"job {job.id} has left its cluster" if now.part_of else f"the cluster of job {job.id} has stopped"
        if time.monotonic() > give_up:
            break
        asked = asked or bool(now.run and control.ask(now.run, Down))
        if not asked and now.state == lookup.RUNNING and not lookup.status_of(job, now.entry).outcome:
            break
    problem = "did not stop in time" if asked else "does not answer from this host"
    raise DaskSlurmError(f"the cluster of job {job.id} {problem}", f"`{scancel_line(job)}` ends the whole job")


def until_released(job_id: str, timeout: float) -> slurm_job.Job | None:
    """Wait until the batch script has ended. Returns the job as last seen."""
    give_up, job = time.monotonic() + timeout, None
    for pause in store.pauses(first=0.2, longest=5):
        with suppress(DaskSlurmError):  # a busy controller says nothing of the job
            job = slurm_job.describe(job_id)
            if not job or not job.holds_nodes:
                break
        if time.monotonic() > give_up:
            break
        time.sleep(pause)
    return job
