"""Tables and progress: rich on a terminal, plain lines anywhere else."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import click

from daskslurm import text


def table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if not sys.stdout.isatty():
        click.echo("\n".join(text.table([headers, *rows])))
        return
    from rich.console import Console
    from rich.table import Column, Table

    drawn = Table(*(Column(header, overflow="fold") for header in headers), box=None, pad_edge=False)
    for row in rows:
        drawn.add_row(*row)
    Console(markup=False, highlight=False, emoji=False).print(drawn)


def say(line: str) -> None:
    click.echo(line if line.startswith(" ") else f"daskslurm: {line}", err=True)


@contextmanager
def progress(prefix: str) -> Iterator[Callable[[str], None]]:
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.text import Text

        with Console(stderr=True).status(Text(prefix)) as spinner:
            yield lambda message: spinner.update(Text(f"{prefix}: {message}"))
        return
    last = [""]

    def show(message: str) -> None:
        if message != last[0]:
            last[0] = message
            say(f"{prefix}: {message}")

    yield show
