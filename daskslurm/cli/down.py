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
    from daskslurm.errors import DaskSlurmError
    from daskslurm.jobs import lookup, waiting

    found = lookup.find(job)
    if not found.live:
        raise waiting.why_gone(found)
    if not found.job.path.exists():  # it may be any job of the user's, and one wrong digit must not end it
        raise DaskSlurmError(
            f"job {job} has no cluster yet", f"`{waiting.scancel_line(found.job)}` ends the job itself"
        )
    output.say(waiting.stop(found))
