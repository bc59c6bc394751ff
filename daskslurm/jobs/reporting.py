"""Gathering a job's report, from its records and, while it runs, from its head."""

import os

from daskslurm import polling, text
from daskslurm.errors import UsageError
from daskslurm.jobs import control, waiting
from daskslurm.jobs.status import ClusterStatus, State, was_killed
from daskslurm.protocol.hellos import Answer, Status
from daskslurm.report.job_report import JobReport
from daskslurm.rundir import journal
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import Request

_WRITE_TIMEOUT = 0.5
KILLED = "killed, with no record of its end"


def gather(found: ClusterStatus) -> tuple[JobReport, Answer | None]:
    if found.problem:
        raise found.problem
    if found.part_of:
        raise UsageError(f"job {found.job.id} is only a part of a cluster", f"name job {found.part_of}")
    run, outcome, state, answer = found.run, found.outcome, str(found.state), None
    if outcome:
        state += f", {outcome.reason} (exit {outcome.status})"
    elif found.state is State.KILLED:
        state = KILLED
    elif run and found.state is State.RUNNING:
        if not (answer := _ask_for_latest(run)):
            state = KILLED if was_killed(found) else "unreachable"
    elif not found.ready:
        state += f", {waiting.describe(found)}"
    intervals = journal.read(run.journal_file) if run else None
    usage = answer.usage if answer else (run.read_summary() or {}).get("usage") if run else None
    request = run.read(Request) if run else None
    note = ""
    if not intervals and usage:
        note = "only the summary is shown, because this job has no journal; earlier releases kept none"
    elif not intervals:
        note = "this job has no journal: its cluster has not been ready, or is of an earlier release"
    command = bool(request and request.command)
    return JobReport(found.job.id, text.one_line(state), intervals or (), usage, command, note), answer


def _ask_for_latest(run: RunDirectory) -> Answer | None:
    """Ask for the status, at which the head stores its latest totals, and give those a moment to arrive."""
    before = _size(run)
    if answer := control.ask(run, Status):
        for _ in polling.poll(_WRITE_TIMEOUT):
            if _size(run) != before:
                break
    return answer


def _size(run: RunDirectory) -> int:
    try:
        with run.journal_file.open("rb") as file:  # Opening it makes NFS ask its server.
            return file.seek(0, os.SEEK_END)
    except OSError:
        return 0
