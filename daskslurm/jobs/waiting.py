"""Following a job from outside it: often through the file system, and rarely through the controller."""

import math
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from daskslurm import polling, text
from daskslurm.errors import DaskSlurmError, Status, UsageError
from daskslurm.jobs import control, lookup
from daskslurm.jobs.status import ClusterStatus, State, asks_slurm, status_of, was_killed
from daskslurm.protocol.hellos import Answer, Down, Ping
from daskslurm.protocol.session import longest_silence
from daskslurm.report import conclusion, failures, tails
from daskslurm.rundir import paths, store
from daskslurm.rundir.records import Outcome, Phase, Progress, Ready, Request
from daskslurm.slurm import clusters, commands, queue
from daskslurm.slurm import job as slurm_job

_STOP_TIMEOUT = 60.0


def follow(first: ClusterStatus, timeout: float = math.inf) -> Iterator[ClusterStatus]:
    """Yield the cluster's status again and again, until `timeout` seconds have passed."""
    deadline = time.monotonic() + timeout
    if not paths.is_job_id(first.job.id):  # A task of an array has no id of its own until it starts.
        for _ in polling.poll(timeout, first=0.5, longest=15):
            if paths.is_job_id((first := lookup.find(first.job.full_id)).job.id):
                break
            yield first
        else:
            return
    job, entry, run = first.job, first.entry, first.job.latest_run()
    questions = polling.pauses(first=0.5, longest=15)
    next_question, first_failure = time.monotonic() + next(questions), None
    yield first
    for _ in polling.poll(deadline - time.monotonic(), first=0.05, longest=0.5):
        earlier, run = run, job.latest_run()
        if asks_slurm(job) and (time.monotonic() > next_question or run != earlier):
            try:
                entry, first_failure = queue.mine(job.cluster, once=True).get(job.id), None
            except DaskSlurmError as error:
                first_failure = first_failure or time.monotonic()
                if time.monotonic() - first_failure > commands.CONTROLLER_TIMEOUT:
                    if not (run and (run.read(Outcome) or control.ask(run, Ping))):
                        raise commands.NoAnswer(error.cause, error.fix) from None
                    first_failure = None
            next_question = time.monotonic() + next(questions)
        yield status_of(job, entry)


def describe(current: ClusterStatus) -> str:
    if current.state == State.PENDING and current.entry:
        start = current.entry.start
        expected = f", expected to start at {time.strftime('%a %H:%M', time.localtime(start))}" if start else ""
        reason = "" if current.entry.reason == "None" else f" ({current.entry.reason})"
        return f"in the queue{reason}{expected}"
    if current.state == State.SUSPENDED:
        return "suspended by Slurm"
    if _is_booting(current):
        return "its nodes are booting"
    if not (progress := current.run.read(Progress) if current.run else None):
        return "starting"
    workers = f", {progress.workers} of {progress.expected_workers} workers" if progress.expected_workers else ""
    return f"{progress.phase}: {progress.nodes} of {progress.expected_nodes} nodes{workers}"


def _is_booting(current: ClusterStatus) -> bool:
    return bool(current.entry and current.entry.state == "CONFIGURING" and not current.run)


def why_gone(current: ClusterStatus, quote_log: bool = True) -> DaskSlurmError:
    """Explain why the cluster cannot be used. With no outcome on record, the cause quotes the end of the job log."""
    if current.problem and current.may_be_live:
        return DaskSlurmError(current.problem.cause, f"`daskslurm down {current.job.id}` stops its cluster")
    if current.problem:
        return current.problem
    if current.run and current.outcome:
        return failures.as_error(current.outcome, current.run)
    job = commands.retried(lambda: slurm_job.describe(current.job.full_id)) if asks_slurm(current.job) else None
    cause = f"job {current.job.id} has ended" + (f" ({job.state})" if job else "")
    cause += ", and its cluster was killed" if current.run else " without starting a cluster"
    output = current.run.launcher_output if current.run and current.run.launcher_output.exists() else job and job.output
    if not (quote_log and output and (last := tails.of_file(Path(output)))):
        return DaskSlurmError(cause, "start a new one")
    before = f" (after: {last[-2]})" if len(last) > 1 else ""
    return DaskSlurmError(f"{cause}; its last line is: {last[-1]}{before}", f"see {text.path(output)}")


def until_ready(
    first: ClusterStatus, timeout: float, show: Callable[[str], None] = lambda _: None
) -> tuple[ClusterStatus, Ready]:
    for current in follow(first, timeout):
        # The scheduler file comes a moment after the record, and callers pass it straight to a client.
        if (
            current.state == State.RUNNING
            and current.run
            and current.ready
            and (current.run.read(Progress) or Progress("")).phase == Phase.RUNNING
        ):
            store.listing(Path(current.ready.scheduler_file).parent)
            return current, current.ready
        if current.part_of:
            raise UsageError(f"job {current.job.id} is only a part of a cluster", f"name job {current.part_of}")
        if not current.live:
            raise why_gone(current)
        show(describe(current))
    cause = f"job {current.job.id} was not ready within {text.duration(timeout)}: {describe(current)}"
    raise DaskSlurmError(cause, "allow a longer time-out", Status.NOT_READY)


def hold(
    current: ClusterStatus, keep: bool = False, releases: bool = False
) -> tuple[Answer | None, socket.socket | None]:
    """Count as a holder of a cluster that is ready, or raise if it has been killed."""
    assert current.run
    answer, connection = control.hold(current.run, keep, releases)
    if not answer and was_killed(current):
        raise DaskSlurmError(f"the cluster of job {current.job.id} was killed", "start a new one", Status.DIED)
    return answer, connection


def stays_live(current: ClusterStatus) -> bool:
    """Return whether it is live. One that is stopping is waited for, so that another can take its place."""
    if current.problem and current.may_be_live:
        raise why_gone(current)
    answer = None
    if current.run and current.state in (State.STARTING, State.RUNNING):
        answer = control.ask(current.run, Ping)
        if not answer and was_killed(current):
            return False
    for later in follow(current, _STOP_TIMEOUT):
        if not (later.live and answer and answer.stopping):
            break
    return later.live


def scancel_line(job: paths.JobDirectory) -> str:
    return " ".join(["scancel", *(clusters.address(job.full_id) if asks_slurm(job) else [job.id])])


def cancel_untracked(job: paths.JobDirectory, error: DaskSlurmError) -> DaskSlurmError:
    """Cancel a job that its submitter has lost track of, so that it does not run on unseen."""
    try:
        slurm_job.cancel(job.full_id)
    except DaskSlurmError:
        return DaskSlurmError(f"lost track of job {job.id}: {error.cause}", f"`{scancel_line(job)}` ends it")
    return DaskSlurmError(f"lost track of job {job.id}, and cancelled it: {error.cause}", "submit it again")


def stop(current: ClusterStatus, reason: str = Down.reason) -> str:
    """Stop a live cluster, and say what was done."""
    job = current.job
    if current.state == State.PENDING:
        slurm_job.cancel(job.full_id)
        return f"job {job.id} was still in the queue, and is cancelled"
    if _is_booting(current):
        slurm_job.cancel(job.full_id)
        return f"job {job.id} was still waiting for its nodes to boot, and is cancelled"
    if current.state == State.SUSPENDED:
        raise DaskSlurmError(
            f"job {job.id} is suspended, so its cluster cannot stop", f"`{scancel_line(job)}` ends the job"
        )
    request = current.run.read(Request) if current.run else None
    outage = longest_silence(request.settings["node_timeout"]) if request else 0  # The head waits for a silent node.
    asked = False
    for current in follow(current, _STOP_TIMEOUT + outage):  # noqa: B020
        if not current.live:
            return (
                f"job {job.id} has left its cluster" if current.part_of else f"the cluster of job {job.id} has stopped"
            )
        asked = asked or bool(current.run and control.ask(current.run, Down, reason=reason))
        if not asked and current.run and was_killed(current):
            conclusion.record(current.run, Outcome(Status.DIED, "the cluster was killed", time.time()))
            return f"the cluster of job {job.id} has stopped already: it was killed"
        if not asked and current.state == State.RUNNING and not status_of(job, current.entry).outcome:
            break
    problem = "did not stop in time" if asked else "does not answer from this host"
    raise DaskSlurmError(f"the cluster of job {job.id} {problem}", f"`{scancel_line(job)}` ends the whole job")


def stop_unreadable(current: ClusterStatus) -> str:
    """Stop a cluster with a damaged record. Only its head's address is needed."""
    job = current.job
    for run in reversed(job.runs()):
        with suppress(store.Unreadable):
            if control.ask(run, Down):
                return f"the cluster of job {job.id} is stopping"
    cause = f"the cluster of job {job.id} cannot be reached" + (
        f", and {current.problem.cause}" if current.problem else ""
    )
    fix = f"`kill {job.id.rpartition('-')[2]}` on {job.local_host}" if job.is_local else f"`{scancel_line(job)}`"
    raise DaskSlurmError(cause, f"{fix} ends it")


def until_released(job_id: str, timeout: float) -> slurm_job.SlurmJob | None:
    """Wait until the batch script has ended, and return the job as it was last seen."""
    job = None
    for _ in polling.poll(timeout, first=0.2, longest=5):
        with suppress(DaskSlurmError):  # A busy controller says nothing of the job.
            job = slurm_job.describe(job_id)
            if not job or not job.holds_nodes:
                break
    return job
