"""Stopping a run in order, and recording how it ended."""

import asyncio
import time
from contextlib import suppress
from functools import partial

from daskslurm import codec, text
from daskslurm.errors import DaskSlurmError, Status
from daskslurm.plan.model import Plan
from daskslurm.rundir import scheduler_file, store
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import Failure, Outcome, Ready, Request
from daskslurm.settings.options import Settings
from daskslurm.supervise import closing, report
from daskslurm.supervise.closing import Farewell
from daskslurm.supervise.command import Command
from daskslurm.supervise.meeting import Meeting
from daskslurm.supervise.tasks import in_thread

_FAREWELL_DEADLINE = 8.0


class WindingUp:
    def __init__(self, run: RunDirectory, request: Request, settings: Settings, head: str) -> None:
        self.lines: list[str] = []
        self.explanations: dict[str, None] = {}  # shown only if the run fails
        self.command_status: int | None = None
        self._run = run
        self._request = request
        self._settings = settings
        self._head = head
        self._ready: Ready | None = None
        self._ready_at = 0.0

    def mark_ready(self, ready: Ready) -> None:
        self._ready, self._ready_at = ready, time.monotonic()

    async def wind_up(
        self, status: int, reason: str, failures: list[Failure], plan: Plan | None, command: Command, meeting: Meeting
    ) -> Outcome:
        if self._ready:
            with suppress(TimeoutError):  # a hung mount must not keep the command from its signal
                await asyncio.wait_for(in_thread(partial(scheduler_file.withdraw, self._ready)), 2)
        notes = ["the command ignored SIGTERM, and was killed"] if await command.stop() else []
        served = time.monotonic() - self._ready_at
        root = report.rank(failures)[0] if failures else None
        by_command = bool(root and root.first.consequence and status == self.command_status)
        why = report.pointer(root) if root and not by_command else ""
        await meeting.adjourn(why, root.hosts if root else (), _FAREWELL_DEADLINE)
        farewells = {name: codec.load(Farewell, one["farewell"]) for name, one in meeting.replies["stopped"].items()}
        told = [(name, note) for name, farewell in farewells.items() for note in farewell.notes]
        told += [
            (name, "the agent did not stop when asked") for name in meeting.missing("stopped") & meeting.links.keys()
        ]
        notes += [f"{hosts}: {note}" for hosts, note in text.fold(told)]

        summary: dict[str, object] = {}
        if plan:
            fabric = closing.fabric(list(plan.nodes), farewells, self._settings.fabric_check)
            summary["fabric"] = fabric.record
            if self._ready:
                figures = closing.usage(plan, farewells, self._ready.seconds, served)
                summary["usage"] = figures | {"hint": closing.hint(figures)}
                self.lines += [*closing.usage_lines(figures), *fabric.lines]
            if fabric.alarms and status == self.command_status == Status.OK and self._settings.fabric_check == "fail":
                status, reason = Status.FABRIC, "network error counters rose"
                fix = "check the results, and show these counters to your administrators"
                nodes = {alarm.partition(" ")[0] for alarm in fabric.alarms}
                failures = [Failure(node, report.RUNNING, reason, fix, status) for node in nodes]
            if failures:
                notes += [f"network errors rose: {alarm}" for alarm in fabric.alarms[:3]]

        requeue = by_command and status == Status.REQUEUE and self._request.restarts < self._settings.max_requeues
        if requeue:
            failures, reason = (
                [],
                f"the command asked for requeue {self._request.restarts + 1} of {self._settings.max_requeues}",
            )
        elif by_command and status == Status.REQUEUE and self._settings.max_requeues:
            notes.append(f"not requeued: all {self._settings.max_requeues} of --max-requeues are spent")
        if failures:
            notes += self.explanations
        with suppress(DaskSlurmError):  # the nodes' notes tell of a full disk
            if summary:
                store.write_record(self._run.summary_file, {"status": int(status), "reason": reason, **summary})
        return Outcome(status, reason, time.time(), tuple(failures), tuple(notes), tuple(self.lines), requeue)
