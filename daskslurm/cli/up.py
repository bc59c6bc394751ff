from typing import TYPE_CHECKING, Any

import click

from daskslurm.cli import flags, output

if TYPE_CHECKING:
    from daskslurm.cli.start import Result


@click.command("up", context_settings=flags.TAKES_COMMAND)
@flags.add(flags.of("up"))
@click.argument("argv", metavar="[-- COMMAND...]", nargs=-1, type=click.UNPROCESSED)
def command(argv: tuple[str, ...], **values: Any) -> int:
    """Start a cluster in this allocation.

    With a command, run it once every worker is there, then stop. Without one, serve until `daskslurm down`.

    \b
    Example:
      daskslurm up --mode ib -- python job.py
    """
    from daskslurm.cli import start
    from daskslurm.jobs import membership
    from daskslurm.settings import secret_flags
    from daskslurm.settings.resolve import resolve

    try:
        if joining := membership.from_submitting_cluster():
            return conclude(start.join(joining))
    except membership.ClusterEnded as why:
        output.say(str(why))
        return 0
    settings = resolve(given := secret_flags.take(flags.given(values)))
    if not settings.join:
        return conclude(start.start(settings, argv), settings.dry_run)
    membership.check_options(given, argv)
    return conclude(start.join(membership.from_options(settings.join, given, settings.start_timeout)))


def conclude(result: "Result", dry_run: bool = False) -> int:
    from daskslurm.report import conclusion

    if not (result.run and result.outcome):
        return result.status
    if dry_run and result.status == 0:
        click.echo("\n".join(result.outcome.lines))
        return 0
    return conclusion.conclude(result.run, result.outcome)
