import dataclasses
import math
import sys
from typing import TYPE_CHECKING, Any

import click

from daskslurm.cli import flags, output

if TYPE_CHECKING:
    from daskslurm.jobs.lookup import JobStatus
    from daskslurm.rundir.paths import JobDirectory
    from daskslurm.settings.options import Settings

_RELEASE_DEADLINE = 60.0


@click.command("submit", context_settings=flags.TAKES_COMMAND)
@flags.add([*flags.of("submit"), *(name for name in flags.of("up") if name != "local")])
@click.option("--detach", is_flag=True, help="Print the job id and return at once.")
@click.option("--print", "only_print", is_flag=True, help="Write the batch script to standard output instead.")
@click.argument("argv", metavar="[-- COMMAND...]", nargs=-1, type=click.UNPROCESSED)
def command(argv: tuple[str, ...], detach: bool, only_print: bool, **values: Any) -> int:
    """Submit a cluster as a batch job.

    With a command, show its output and return its status. Without one, return once the cluster is ready.
    Ctrl-C cancels the job.

    \b
    Example:
      daskslurm submit -N 4 -t 1:00:00 --exclusive -- python job.py
    """
    from daskslurm.batch.script import directives
    from daskslurm.jobs import lookup, membership, submission, waiting
    from daskslurm.settings.resolve import resolve
    from daskslurm.slurm import commands, job

    given = flags.given(values)
    settings = resolve(given)
    if settings.join:
        membership.check_options(given, argv)
        if not (only_print or (cluster := lookup.find(settings.join)).live):
            raise waiting.why_gone(cluster)
        settings = dataclasses.replace(settings, name=None)
    elif settings.scheduler == "here":
        return _stay_here(settings, argv, detach or only_print)
    if only_print:
        click.echo(submission.script(given, settings, argv, to_keep=True), nl=False)
        return 0
    try:
        submitted = _submit(given, settings, argv)
    except commands.Rejected as refusal:
        click.echo(refusal.cause, err=True)
        return refusal.status
    if detach:
        click.echo(lookup.shown_id(submitted.job))
        return 0
    elsewhere = "" if lookup.shown_id(submitted.job) == submitted.job.id else f" to cluster {submitted.job.cluster}"
    output.say(f"submitted job {submitted.job.id}{elsewhere}")
    try:
        appends = "--open-mode=append" in directives(settings)
        if settings.join:
            return _until_joined(submitted)
        return _stream(submitted, appends) if argv or settings.dry_run else _greet(submitted)
    except KeyboardInterrupt:
        job.cancel(submitted.job.full_id)
        output.say(f"cancelled job {submitted.job.id}")
        raise
    except commands.NoAnswer as error:
        raise waiting.give_up_on(submitted.job, error) from None


def _submit(given: dict[str, Any], settings: "Settings", argv: tuple[str, ...]) -> "JobStatus":
    from daskslurm.jobs import naming, submission

    submitted: list[JobStatus] = []

    def submit() -> "JobDirectory":
        submitted.append(submission.submit(given, settings, argv))
        return submitted[0].job

    naming.claim(None if settings.dry_run else settings.name, submit)
    return submitted[0]


def _stay_here(settings: "Settings", argv: tuple[str, ...], wants_a_job: bool) -> int:
    from daskslurm.cli import start, up
    from daskslurm.errors import UsageError

    if wants_a_job:
        cause = "with --scheduler here there is no first job to print or to detach from"
        raise UsageError(cause, "run this in tmux, or use --workers-per-node 0 for a small first job")
    return up.conclude(start.start(settings, argv), settings.dry_run)


def _until_joined(submitted: "JobStatus") -> int:
    from daskslurm.jobs import lookup, waiting

    with output.progress(f"job {submitted.job.id}") as show:
        for now in waiting.follow(submitted):
            if not now.live:
                raise waiting.why_gone(now)
            if now.state == lookup.RUNNING:
                break
            show(waiting.describe(now))
    output.say(f"job {now.job.id} has joined the cluster of job {now.part_of}")
    return 0


def _greet(submitted: "JobStatus") -> int:
    from daskslurm.jobs import waiting
    from daskslurm.report.ready import ready_lines
    from daskslurm.rundir.records import Progress

    # The queue takes as long as it takes; once the job runs, its own start time-out bounds the wait.
    with output.progress(f"job {submitted.job.id}") as show:
        now, ready = waiting.until_ready(submitted, math.inf, show)
    assert now.run is not None
    progress = now.run.read(Progress) or Progress("")
    for line in ready_lines(ready, progress, now.job.id, serving=True, token=sys.stderr.isatty()):
        output.say(line)
    return 0


def _stream(submitted: "JobStatus", appends: bool) -> int:
    from daskslurm.cli.job_log import JobLog
    from daskslurm.errors import Status
    from daskslurm.jobs import lookup, waiting

    job_id = submitted.job.id
    log = JobLog(submitted.job.full_id, appends)
    statuses = waiting.follow(submitted)
    with output.progress(f"job {job_id}") as show:
        for now in statuses:
            if now.state != lookup.PENDING:
                break
            show(waiting.describe(now))
    log.locate()  # some of a name, such as %N, is known only once the job runs
    while now.live:
        log.copy()
        now = next(statuses)
    ended = waiting.until_released(submitted.job.full_id, _RELEASE_DEADLINE)
    log.finish()
    if now.outcome:
        return now.outcome.status
    output.say(waiting.why_gone(now).cause.partition("; its last line")[0])
    return (ended.status if ended else 0) or (Status.CANCELLED if ended and ended.state == "CANCELLED" else Status.DIED)
