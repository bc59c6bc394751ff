import click

from daskslurm.cli import output


@click.command("down")
@click.argument("job", required=False)
def command(job: str | None) -> None:
    """Stop a cluster cleanly.

    A batch job then ends as COMPLETED; an allocation from salloc stays.

    \b
    Example:
      daskslurm down 4711
    """
    from dataclasses import replace

    from daskslurm.errors import DaskSlurmError
    from daskslurm.jobs import lookup, membership, waiting
    from daskslurm.rundir import store
    from daskslurm.slurm import job as slurm_job

    found = lookup.find(job)
    if not found.may_be_live:
        raise waiting.why_gone(found)
    if not found.job.path.exists():  # It may be any job of the user's, and one wrong digit must not end it.
        raise DaskSlurmError(
            f"job {job} has no cluster yet", f"`{waiting.scancel_line(found.job)}` ends the job itself"
        )
    try:
        output.say(waiting.stop_unreadable(found) if found.problem else waiting.stop(found))
    except store.Unreadable as problem:
        output.say(waiting.stop_unreadable(replace(found, problem=problem)))
    for other in membership.queued_to_join(found):
        slurm_job.cancel(other.full_id)
        output.say(f"job {other.id} was in the queue to join it, and is cancelled")
