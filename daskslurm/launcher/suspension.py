"""Whether Slurm has suspended the job. A launcher on a login node runs on meanwhile, and hears only silence."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from daskslurm.errors import DaskSlurmError
from daskslurm.process import uptime
from daskslurm.process.background import in_time
from daskslurm.slurm import commands, job

_ASK_TIMEOUT = 5.0


async def wait_for_resume(job_id: str, seconds: float, still_needed: Callable[[], bool]) -> None:
    """Wait until the job has run for `seconds` without a suspension, or Slurm has long given no answer."""
    answered = uptime.now()
    while still_needed():
        suspended = await in_time(lambda: _was_suspended(job_id, seconds), _ASK_TIMEOUT + 1, None)
        if suspended:
            answered = uptime.now()
        elif suspended is not None or uptime.now() - answered > commands.CONTROLLER_TIMEOUT:
            return
        await asyncio.sleep(seconds)


def _was_suspended(job_id: str, seconds: float) -> bool | None:
    with suppress(DaskSlurmError):
        seen = job.describe(job_id, _ASK_TIMEOUT)
        return bool(seen and (seen.state in job.SUSPENDED or time.time() - seen.resumed < seconds))
    return None
