import json
import shutil
from pathlib import Path

import click

from daskslurm.cli import output
from daskslurm.errors import DaskSlurmError, UsageError

_WIDEST = 110


@click.command("report")
@click.argument("job", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print the report for scripts.")
@click.option("--html", type=click.Path(dir_okay=False, path_type=Path), help="Also write a page with timelines.")
def command(job: str | None, as_json: bool, html: Path | None) -> None:
    """Say what a job cost, where its time went, and what to change.

    It works while the job runs, and after it has ended in any way.

    \b
    Example:
      daskslurm report 4711 --html report.html
    """
    from daskslurm.jobs import lookup, reporting
    from daskslurm.report.page import page
    from daskslurm.rundir import store

    if html and html.exists() and not html.is_file():
        raise UsageError(f"{html} is not a regular file", "give --html the name of a file")
    report, _ = reporting.gather(lookup.find(job, ended_too=True))
    width = min(shutil.get_terminal_size((_WIDEST, 0)).columns, _WIDEST)
    click.echo(json.dumps(report.data, indent=2) if as_json else "\n".join(report.lines(max(width, 40))))
    if html:
        try:
            store.write_whole(html.expanduser().resolve(), page(report).encode())
        except OSError as error:
            raise DaskSlurmError(f"cannot write {html}: {error.strerror}", "give --html another path") from None
        output.say(f"wrote {html}")
