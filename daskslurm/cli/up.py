from typing import Any

import click

from daskslurm.cli import flags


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
    from daskslurm.report import conclusion
    from daskslurm.settings import secret_flags
    from daskslurm.settings.resolve import resolve

    settings = resolve(secret_flags.take(flags.given(values)))
    result = start.start(settings, argv)
    if not (result.run and result.outcome):
        return result.status
    if settings.dry_run and result.status == 0:
        click.echo("\n".join(result.outcome.lines))
        return 0
    return conclusion.conclude(result.run, result.outcome)
