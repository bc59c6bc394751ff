"""The verbs, each imported only when it is asked for."""

from importlib import import_module

import click

from daskslurm import __version__, text

VERBS = ("up", "submit", "status", "top", "report", "scale", "logs", "down", "run", "exec", "attach", "doctor")


class _Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(VERBS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in VERBS:
            command: click.Command = import_module(f"daskslurm.cli.{cmd_name}").command
            return command
        if ctx.resilient_parsing:
            return None
        raise click.UsageError(f"unknown verb {cmd_name!r}; the nearest is {text.nearest(cmd_name, VERBS)!r}")


@click.group(cls=_Verbs, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, message="%(prog)s %(version)s")
def daskslurm() -> None:
    """Turn a Slurm allocation into a Dask cluster.

    \b
    Examples:
      daskslurm submit -N 4 -t 1:00:00 -- python job.py
      daskslurm up --local -- python job.py
    """
