"""One frame of `daskslurm top`."""

from collections.abc import Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from daskslurm import text
from daskslurm.report.job_report import JobReport
from daskslurm.rundir import journal
from daskslurm.rundir.journal import TaskTotals
from daskslurm.rundir.records import JobRow, JobState

_BAR = 20
_RECENT = 4.0  # The nodes' rates are those of about this many seconds.
_SPARE_LINES = 3


def frame(report: JobReport, jobs: Sequence[JobRow], seconds_left: float | None, height: int) -> RenderableType:
    """Draw the frame in at most `height` lines. All cells are `Text`, so that no name is read as markup."""
    total = report.total
    parts = [f"job {report.job}: {report.state}", f"up {text.duration(round(total.end))}"]
    parts += [] if seconds_left is None else [f"{text.duration(round(seconds_left))} left"]
    sections = [_tasks(report), _nodes(report), _running(report), _waiting_jobs(jobs), _errors(report)]
    sections = [section for section in sections if len(section) > 1]
    # Each section has a blank line and its headings. The short ones leave their room to the long ones.
    room, shown = height - _SPARE_LINES - 2 * len(sections), [0] * len(sections)
    while room > 0 and (short := [index for index, rows in enumerate(sections) if shown[index] < len(rows) - 1]):
        for index in short[:room]:
            shown[index] += 1
        room -= len(short)
    drawn: list[RenderableType] = [Text(", ".join(parts), "bold", no_wrap=True, overflow="ellipsis")]
    drawn += [Text(report.note)] * bool(report.note)
    for rows, count in zip(sections, shown, strict=True):
        drawn += [Text(), _table(rows, max(1, count))]
    return Group(*drawn)


def _table(rows: list[list[Any]], most: int) -> Table:
    headings, *body = rows
    more = f" ({most} of {len(body):,})" if len(body) > most else ""
    first = Column(Text(headings[0] + more), no_wrap=True, ratio=1)
    table = Table(first, *(Column(one, no_wrap=True) for one in headings[1:]), box=None, pad_edge=False, expand=True)
    for row in body[:most]:
        table.add_row(*(cell if isinstance(cell, Text) else Text(str(cell)) for cell in row))
    return table


def _tasks(report: JobReport) -> list[list[Any]]:
    total, rows = report.total, []
    tasks = {name: TaskTotals() for name in total.left} | total.tasks
    for name in sorted(tasks, key=lambda name: (name not in total.left, -tasks[name].seconds)):
        one, left = tasks[name], total.left.get(name, 0)
        count = max(1, one.done + one.failed + left)
        failed = max(_BAR * one.failed // count, one.failed > 0)
        done = max(0, _BAR * (one.done + one.failed) // count - failed)
        bar = Text.assemble(("#" * done, "green"), ("x" * failed, "red"), ("." * (_BAR - done - failed), "dim"))
        rows.append([name, bar, f"{one.done:,}", f"{one.failed:,}", f"{left:,}"])
    return [["TASK", "", "DONE", "FAILED", "LEFT"], *rows]


def _nodes(report: JobReport) -> list[list[Any]]:
    """List the nodes with the fullest memory first, after a row for all of them."""
    recent = journal.merge(one for one in report.intervals if one.end > report.total.end - _RECENT)
    nodes = dict(
        sorted(recent.nodes.items(), key=lambda item: (-round(item[1].memory / (item[1].limit or 1), 1), item[0]))
    )
    if len(nodes) > 1:
        fields = ("threads", "busy", "cpu", "gpus", "gpu_busy", "memory", "limit", "on_disk")
        nodes = {f"all {len(nodes):,}": journal.NodeTotals(**{name: recent.of_nodes(name) for name in fields})} | nodes  # type: ignore[arg-type]
    rows = [
        [
            name,
            f"{min(1, max(0, node.busy / node.threads)):.0%}",
            f"{max(0, node.cpu) / node.threads:.0%}",
            text.size(node.memory) + f" of {text.size(node.limit)}" * bool(node.limit),
            f"{node.gpu_busy / node.gpus:.0%}" if node.gpus else "-",
            text.size(node.on_disk),
        ]
        for name, node in nodes.items()
        if node.threads
    ]
    return [["NODE", "BUSY", "CPU", "MEMORY", "GPU", "SPILLED"], *rows]


def _running(report: JobReport) -> list[list[Any]]:
    rows = [[one.key, one.node, text.duration(round(one.seconds))] for one in report.total.running]
    return [["LONGEST RUNNING", "NODE", "TIME"], *rows]


def _waiting_jobs(jobs: Sequence[JobRow]) -> list[list[Any]]:
    waiting = (job for job in jobs if job.state != JobState.RUNNING)
    rows = [[job.job or "-", job.group, job.state, job.nodes, text.one_line(job.reason, 36)] for job in waiting]
    return [["JOB", "GROUP", "STATE", "NODES", "REASON"], *rows]


def _errors(report: JobReport) -> list[list[Any]]:
    return [["FAILURES"], *([line] for line in report.error_lines())]
