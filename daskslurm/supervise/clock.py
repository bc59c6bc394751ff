"""The job's time limit: warning ahead of it, and telling it from a cancellation."""

import asyncio
import math
import time
from contextlib import suppress

from daskslurm import text
from daskslurm.errors import DaskSlurmError, Status
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import Request
from daskslurm.slurm import commands, job
from daskslurm.slurm.job import Job
from daskslurm.supervise import logs
from daskslurm.supervise.tasks import in_thread

_ASK_EVERY, _ASK_WHILE_WARNED = 300.0, 15.0
_ASK_DEADLINE = 2.0


def warning_time(start: float, end: float, grace: float) -> float:
    return end - min(grace, (end - start) / 2)


class Clock:
    def __init__(self, run: RunDirectory, request: Request, grace: float, in_slurm: bool) -> None:
        self._run = run
        self._job = request.job
        self._grace = grace
        self._can_ask = in_slurm and commands.available("scontrol")
        self._asked_at_launch = request.launcher
        self._start = request.job_start or request.created
        self._end = request.job_end
        self._warned = self._for_good = False

    async def _ask(self) -> Job | None:
        with suppress(DaskSlurmError):  # a busy controller leaves the last answer standing
            if self._can_ask and (now := await in_thread(lambda: job.describe(self._job, _ASK_DEADLINE))):
                self._start, self._end = now.start or self._start, now.end
                return now
        return None

    async def watch(self) -> None:
        if not self._asked_at_launch:
            await self._ask()
        while True:
            wait = warning_time(self._start, self._end, self._grace) - time.time() if self._end else _ASK_EVERY
            if wait <= 0 and self._end:
                self._warn(f"the time limit is {text.duration(max(0, round(self._end - time.time())))} away")
            elif self._warned and not self._for_good:
                self._warned = False
                self._run.ending_flag.unlink(missing_ok=True)
                logs.say("the time limit was extended; daskslurm.ending() is false again")
            await asyncio.sleep(min(wait, _ASK_EVERY) if wait > 0 else _ASK_WHILE_WARNED)
            await self._ask()

    def warn_for_good(self, why: str) -> None:
        self._for_good = True
        self._warn(why)

    def _warn(self, why: str) -> None:
        if self._warned:
            return
        self._warned = True
        try:
            self._run.ending_flag.touch(0o600)
        except OSError as error:
            logs.say(f"warning: {why}, and the command cannot be told: {error.strerror}")
        else:
            logs.say(f"{why}; daskslurm.ending() is now true")

    async def explain_term(self) -> tuple[int, str] | None:
        """Slurm sends the same TERM for three reasons. None for a pre-emption that still leaves time."""
        now = await self._ask()
        # Without a time limit, Slurm 22.05 shows no end until it has passed.
        if now and now.preempted and now.state == "RUNNING" and time.time() < (now.end or math.inf) - 1:
            self.warn_for_good("the job is being pre-empted")
            return None
        if now and now.preempted:
            return Status.CANCELLED, "pre-empted"
        # Once a job is ending, Slurm gives that moment as its end, so only the state tells.
        timed_out = (
            now.state == "TIMEOUT" or now.reason == "TimeLimit" if now else time.time() >= (self._end or math.inf) - 1
        )
        return (Status.TIME_LIMIT, "the time limit was reached") if timed_out else (Status.CANCELLED, "cancelled")
