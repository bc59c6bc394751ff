"""Whether Slurm has suspended the job. A launcher on a login node runs on meanwhile, and hears only silence."""

import time
from contextlib import suppress

from daskslurm.errors import DaskSlurmError
from daskslurm.process import uptime
from daskslurm.process.background import in_time
from daskslurm.slurm import job

_ASK_DEADLINE = 5.0
# A controller that restarts is away for a while, and the job is none the worse.
_CONTROLLER_PATIENCE = 300.0


class Suspension:
    def __init__(self, job_id: str, runs_on: bool) -> None:
        self._job = job_id
        self._runs_on = runs_on
        self._unanswered_since: float | None = None

    async def within(self, seconds: float) -> bool:
        """Whether the job may have been suspended at some time in the last `seconds`."""
        if not self._runs_on:
            return False
        answer = await in_time(lambda: self._ask(seconds), _ASK_DEADLINE + 1, None)
        if answer is not None:
            self._unanswered_since = None
            return answer
        self._unanswered_since = self._unanswered_since or uptime.now()
        return uptime.now() - self._unanswered_since < _CONTROLLER_PATIENCE

    def _ask(self, seconds: float) -> bool | None:
        with suppress(DaskSlurmError):
            seen = job.describe(self._job, _ASK_DEADLINE)
            return bool(seen and (seen.state in job.SUSPENDED or time.time() - seen.resumed < seconds))
        return None
