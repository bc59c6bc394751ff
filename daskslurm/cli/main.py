"""The entry point. Expected errors become text here, and nowhere else."""

import os
import sys
from typing import NoReturn

from daskslurm.process import signals


def main() -> NoReturn:
    if sys.argv[1:2] == ["up"]:
        signals.hold_warnings()
    import click

    from daskslurm.cli import flags
    from daskslurm.cli.group import daskslurm
    from daskslurm.errors import DaskSlurmError, Status

    try:
        status = daskslurm.main(prog_name="daskslurm", standalone_mode=False)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = Status.USAGE
    except click.NoSuchOption as error:
        click.echo(f"daskslurm: {flags.unknown(error)}", err=True)
        status = Status.USAGE
    except click.ClickException as error:
        click.echo(f"daskslurm: {error.format_message()}", err=True)
        status = error.exit_code
    except DaskSlurmError as error:
        click.echo(f"daskslurm: {error}", err=True)
        status = error.status
    except (click.Abort, KeyboardInterrupt):
        status = Status.INTERRUPTED
    except BrokenPipeError:
        status = 141  # as a program that dies of SIGPIPE
    os._exit(status or 0)  # Tearing the interpreter down would only keep the nodes longer.
