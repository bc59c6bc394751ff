import dataclasses
import math
from typing import TYPE_CHECKING, Any

import click

from daskslurm.cli import flags, output

if TYPE_CHECKING:
    from daskslurm.jobs.status import ClusterStatus
    from daskslurm.rundir.paths import JobDirectory
    from daskslurm.settings.options import Settings

_RELEASE_TIMEOUT = 60.0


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
    from daskslurm.jobs import lookup, membership, submission, waiting
    from daskslurm.settings.resolve import resolve
    from daskslurm.slurm import commands, job
    from daskslurm.slurm.script import directives

    given = flags.given(values)
    settings = resolve(given)
    if settings.join:
        membership.check_options(given, argv)
        if not (only_print or (cluster := lookup.find(settings.join)).live):
            raise waiting.why_gone(cluster)
        settings = dataclasses.replace(settings, name=None)
    elif settings.scheduler == "here":
        return _run_scheduler_here(settings, argv, detach, only_print)
    if only_print:
        click.echo(submission.script(given, settings, argv, to_keep=True), nl=False)
        return 0
    try:
        submitted = _submit(given, settings, argv)
    except commands.Rejected as refusal:
        click.echo(refusal.cause, err=True)
        return refusal.status
    if settings.join:
        membership.announce(submitted.job, settings.join, given)
    if detach:
        click.echo(lookup.shown_id(submitted.job))
        return 0
    elsewhere = "" if lookup.shown_id(submitted.job) == submitted.job.id else f" to cluster {submitted.job.cluster}"
    output.say(f"submitted job {submitted.job.id}{elsewhere}")
    try:
        appends = "--open-mode=append" in directives(settings)
        if settings.join:
            return _until_joined(submitted)
        return _stream(submitted, appends) if argv or settings.dry_run else _until_ready(submitted)
    except KeyboardInterrupt:
        job.cancel(submitted.job.full_id)
        output.say(f"cancelled job {submitted.job.id}")
        raise
    except commands.NoAnswer as error:
        raise waiting.cancel_untracked(submitted.job, error) from None


def _submit(given: dict[str, Any], settings: "Settings", argv: tuple[str, ...]) -> "ClusterStatus":
    from daskslurm.jobs import naming, submission

    submitted: list[ClusterStatus] = []

    def submit() -> "JobDirectory":
        submitted.append(submission.submit(given, settings, argv))
        return submitted[0].job

    naming.claim(None if settings.dry_run else settings.name, submit)
    return submitted[0]


def _run_scheduler_here(settings: "Settings", argv: tuple[str, ...], detach: bool, only_print: bool) -> int:
    from daskslurm.cli import start, up
    from daskslurm.errors import UsageError

    if only_print:
        cause = "with --scheduler here there is no first job to print"
        raise UsageError(cause, "use --workers-per-node 0 for a small first job")
    if detach and not settings.dry_run:
        return _detach_here(settings, argv)
    return up.conclude(start.start(settings, argv), settings.dry_run)


def _detach_here(settings: "Settings", argv: tuple[str, ...]) -> int:
    from daskslurm import text
    from daskslurm.client.background_launcher import BackgroundLauncher
    from daskslurm.head.command import check
    from daskslurm.jobs import naming

    def start() -> "JobDirectory":
        launcher = BackgroundLauncher(settings, None, argv)
        launcher.detach()
        output.say(f"the cluster runs on this host; its log is {text.path(launcher.run.launcher_output)}")
        click.echo(launcher.run.job.id)
        return launcher.run.job

    if argv:
        check(argv, settings.env.get("PATH"))
    naming.claim(settings.name, start)
    return 0


def _until_joined(submitted: "ClusterStatus") -> int:
    from daskslurm.jobs import waiting
    from daskslurm.jobs.status import State

    with output.progress(f"job {submitted.job.id}") as show:
        for current in waiting.follow(submitted):
            if not current.live:
                raise waiting.why_gone(current)
            if current.state == State.RUNNING:
                break
            show(waiting.describe(current))
    output.say(f"job {current.job.id} has joined the cluster of job {current.part_of}")
    return 0


def _until_ready(submitted: "ClusterStatus") -> int:
    from daskslurm.jobs import waiting
    from daskslurm.report.ready import ready_lines
    from daskslurm.rundir.records import Progress

    # The queue takes as long as it takes; once the job runs, its own start time-out bounds the wait.
    with output.progress(f"job {submitted.job.id}") as show:
        current, ready = waiting.until_ready(submitted, math.inf, show)
    assert current.run is not None
    progress = current.run.read(Progress) or Progress("")
    for line in ready_lines(ready, progress, current.job.id, serving=True):
        output.say(line)
    return 0


def _stream(submitted: "ClusterStatus", appends: bool) -> int:
    from daskslurm.cli.job_log import JobLog
    from daskslurm.errors import Status
    from daskslurm.jobs import waiting
    from daskslurm.jobs.status import State

    job_id = submitted.job.id
    log = JobLog(submitted.job.full_id, appends)
    statuses = waiting.follow(submitted)
    with output.progress(f"job {job_id}") as show:
        for current in statuses:
            if current.state != State.PENDING:
                break
            show(waiting.describe(current))
    log.locate()  # Some of a name, such as %N, is known only once the job runs.
    while current.live:
        log.copy()
        current = next(statuses)
    ended = waiting.until_released(submitted.job.full_id, _RELEASE_TIMEOUT)
    log.finish()
    if current.outcome:
        return current.outcome.status
    output.say(waiting.why_gone(current, quote_log=False).cause)
    return (ended.status if ended else 0) or (Status.CANCELLED if ended and ended.state == "CANCELLED" else Status.DIED)
