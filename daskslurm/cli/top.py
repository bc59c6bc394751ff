import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from rich.console import RenderableType

    from daskslurm.jobs.status import ClusterStatus
    from daskslurm.protocol.hellos import Answer
    from daskslurm.report.job_report import JobReport

_REFRESH_EVERY, _ASK_SLURM_EVERY = 2.0, 30.0
_PLAIN_HEIGHT = 60


@click.command("top")
@click.argument("job", required=False)
def command(job: str | None) -> None:
    """Watch a cluster's tasks and nodes, until it ends or you press Ctrl-C.

    Where the output is no terminal, it prints one plain frame.

    \b
    Example:
      daskslurm top 4711
    """
    from rich.console import Console
    from rich.live import Live

    from daskslurm.jobs import lookup, reporting, status

    found, asked_at = lookup.find(job, ended_too=True), time.monotonic()
    console = Console(force_terminal=sys.stdout.isatty())
    if not console.is_terminal or console.is_dumb_terminal:
        console.print(_frame(found, *reporting.gather(found), _PLAIN_HEIGHT))
        return
    with suppress(KeyboardInterrupt), Live(console=console, auto_refresh=False) as live:
        while True:
            began = time.monotonic()
            report, answer = reporting.gather(found)
            live.update(_frame(found, report, answer, console.height), refresh=True)
            if not found.live or report.state == reporting.KILLED:
                return
            time.sleep(max(_REFRESH_EVERY, 3 * (time.monotonic() - began)))  # A login node's CPUs are shared.
            if time.monotonic() > asked_at + (_ASK_SLURM_EVERY if found.ready else 2 * _REFRESH_EVERY):
                found, asked_at = lookup.find(found.job.full_id), time.monotonic()
            else:
                found = status.status_or_unreadable(found.job, found.entry)


def _frame(found: "ClusterStatus", report: "JobReport", answer: "Answer | None", height: int) -> "RenderableType":
    from daskslurm.report.top import frame

    end = found.entry.end if found.entry and found.ready else None
    return frame(report, answer.jobs if answer else (), max(0, end - time.time()) if end else None, height)
