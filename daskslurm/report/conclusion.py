"""Record and print a run's outcome, once the agents have stopped."""

import time
from contextlib import suppress

from daskslurm.errors import DaskSlurmError
from daskslurm.report import failures, job_log, tails
from daskslurm.rundir import scheduler_file
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import Failure, Outcome, Phase, Progress, Ready
from daskslurm.slurm import job

CLEAN_UP_TIMEOUT = 30.0  # for an agent to remove its spill directory


def record(run: RunDirectory, outcome: Outcome) -> Outcome:
    """Store the outcome for a head that could not. Agents that still wait for the head see it, and stop."""
    with suppress(DaskSlurmError):
        if ready := run.read(Ready):
            scheduler_file.withdraw(ready)
        run.write(outcome)
    return outcome


def in_place_of_head(run: RunDirectory, host: str, error: DaskSlurmError) -> Outcome:
    progress = run.read(Progress)
    phase = progress.phase if progress else Phase.JOINING
    failure = Failure(host, phase, error.cause, error.fix, error.status, tail=tails.of_file(run.log(host)))
    return record(run, Outcome(error.status, error.cause, time.time(), (failure,)))


def conclude(run: RunDirectory, outcome: Outcome) -> int:
    """Print the last lines of the job log, and return the exit status."""
    job_log.say(*failures.closing_lines(outcome, run))
    job_log.flush()  # a requeue ends this process
    if outcome.requeue:
        try:
            job.requeue(run.job.id)
        except DaskSlurmError as error:
            job_log.say(f"the job was not requeued: {error.cause}; submit it as a batch job with --requeue")
            job_log.flush()
    return outcome.status
