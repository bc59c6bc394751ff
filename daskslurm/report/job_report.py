"""The report on a job: how it ended, what it cost, where the time went, and what to change."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from daskslurm import text
from daskslurm.report import findings
from daskslurm.report.usage import usage_rows
from daskslurm.rundir import journal
from daskslurm.rundir.journal import Interval

_MOST_TASKS, _MOST_ERRORS = 6, 4
_LONGEST_NAME = 32


@dataclass(frozen=True)
class JobReport:
    job: str
    state: str  # in words, with the reason
    intervals: Sequence[Interval]
    usage: Mapping[str, Any] | None  # as in summary.json
    has_command: bool
    note: str = ""  # why there is no journal

    @cached_property
    def total(self) -> Interval:
        return journal.merge(self.intervals)

    @cached_property
    def findings(self) -> list[findings.Finding]:
        return findings.find(self.total, self.has_command)

    @cached_property
    def data(self) -> dict[str, Any]:
        """The report for `--json`. Without a journal, what only that knows is null or empty."""
        total, usage = self.total, self.usage or {}
        # A task may use several CPUs, or hold its thread and use none.
        busy = sum(max(min(node.busy, node.threads), node.cpu) for node in total.nodes.values())
        cores = {"allocated": total.cores, "busy": min(busy, total.cores)}
        gpus = {"allocated": total.gpus, "busy": total.of_nodes("gpu_busy") if total.of_nodes("gpus") else None}
        tasks = sorted(total.tasks.items(), key=lambda item: -item[1].seconds)
        return {
            "job": self.job,
            "state": self.state,
            "note": self.note or None,
            "seconds": total.end if self.intervals else usage.get("ready_seconds", 0) + usage.get("served_seconds", 0),
            "core_seconds": cores if self.intervals else dict.fromkeys(cores),
            "gpu_seconds": gpus if self.intervals else dict.fromkeys(gpus),
            "tasks": [
                {"name": name, "done": one.done, "failed": one.failed, "seconds": one.seconds, "longest": one.longest}
                for name, one in tasks
            ],
            "tasks_left": sum(total.left.values()),
            "errors": [
                {"task": one.task, "exception": one.exception, "node": one.node, "count": one.count, "key": one.key}
                for one in sorted(total.errors.values(), key=lambda one: -one.count)
            ],
            "findings": [vars(one) for one in self.findings],
            "usage": self.usage,
        }

    def facts(self) -> list[tuple[str, str]]:
        """Return pairs of a label and a line."""
        data, rows = self.data, [("note", self.note)]
        if self.intervals:
            done, failed = (int(self.total.of_tasks(name)) for name in ("done", "failed"))
            left = f", {data['tasks_left']:,} unfinished" if data["tasks_left"] else ""
            rows += [
                ("time", text.duration(round(data["seconds"]))),
                ("tasks", f"{done:,} done, {failed:,} failed{left}"),
            ]
            rows += [("cores", _cost(data["core_seconds"], "core")), ("GPUs", _cost(data["gpu_seconds"], "GPU"))]
        if self.usage:
            rows += usage_rows({**self.usage, "hint": ""} if self.findings else self.usage)
        return [(label, line) for label, line in rows if line]

    def task_rows(self, most: int) -> list[list[str]]:
        """Return a table with its headings, or no rows if no task has run."""
        tasks, busy = self.data["tasks"], self.total.of_tasks("seconds") or 1
        rows = [
            [text.one_line(one["name"], _LONGEST_NAME), f"{one['done']:,}", f"{one['failed']:,}"]
            + [text.duration(max(0, one[name])) for name in ("seconds", "longest")]
            + [f"{max(0, one['seconds']) / busy:.0%}"]
            for one in tasks[:most]
        ]
        rows += [[f"and {len(tasks) - most} more", *[""] * 5]] * (len(tasks) > most)
        return [["TASK", "DONE", "FAILED", "TIME", "LONGEST", "SHARE"], *rows] if rows else []

    def error_lines(self) -> list[str]:
        return [
            f"{one['count']:,} x {one['task']}: {one['exception']}" + (f" (last on {one['node']})" * bool(one["node"]))
            for one in self.data["errors"]
        ]

    def no_finding(self) -> str:
        return "No single cause cost a fifth of the workers' time and 10 s." if self.intervals else ""

    def lines(self, width: int) -> list[str]:
        def wrapped(label: str, line: str) -> list[str]:
            first = f"  {label:<11} "
            return textwrap.wrap(
                line, width, initial_indent=first, subsequent_indent=" " * len(first), break_on_hyphens=False
            )

        lines = [f"job {self.job}: {self.state}", *(part for row in self.facts() for part in wrapped(*row))]
        if rows := self.task_rows(_MOST_TASKS):
            lines += ["", *(f"  {line}" for line in text.table(rows))]
        if errors := text.few(self.error_lines(), _MOST_ERRORS):
            lines += ["", *(part for error in errors for part in wrapped("failed", error))]
        for finding in self.findings:
            lines += ["", *wrapped(finding.kind, finding.text), *wrapped("fix", finding.fix)]
        return lines if self.findings or not self.intervals else [*lines, "", f"  {self.no_finding()}"]


def _cost(seconds: Mapping[str, Any], resource: str) -> str:
    if not seconds["allocated"]:
        return ""
    held = f"{text.hours(seconds['allocated'], resource)} allocated"
    if seconds["busy"] is None:
        return held
    busy = text.hours(seconds["busy"], resource, beside=seconds["allocated"])
    return f"{held}, {busy} busy ({seconds['busy'] / seconds['allocated']:.0%})"
