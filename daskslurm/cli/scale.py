import click

from daskslurm.cli import output

_READY_TIMEOUT = 600.0


@click.command("scale")
@click.argument("job", required=False)
@click.option("--nodes", metavar="N", help="Keep this many nodes, the first job's included.")
@click.option("--workers", metavar="N", help="Keep this many workers, rounded up to whole jobs.")
@click.option("--adapt", metavar="MIN:MAX", help="Follow the work with this many nodes.")
@click.option("--idle-after", metavar="DURATION", help="With --adapt, keep an idle job this long.  [default: 2m]")
@click.option("--group", metavar="PRESET", help="The group to size.  [default: the first job's]")
def command(
    job: str | None,
    nodes: str | None,
    workers: str | None,
    adapt: str | None,
    idle_after: str | None,
    group: str | None,
) -> None:
    """Give a cluster more jobs, or fewer.

    It returns at once; `daskslurm status JOB` shows the jobs as they come and go.

    \b
    Example:
      daskslurm scale 4711 --nodes 8
    """
    from daskslurm import text
    from daskslurm.errors import UsageError
    from daskslurm.jobs import lookup, scaling, waiting
    from daskslurm.rundir.records import Size
    from daskslurm.settings import kinds

    if [nodes, workers, adapt].count(None) != 2:
        raise UsageError("scale needs one size", "pass one of --nodes, --workers and --adapt")
    if idle_after is not None and adapt is None:
        raise UsageError("--idle-after has no effect on a fixed size", "leave it out, or pass --adapt")
    idle = None if idle_after is None else kinds.parse(kinds.DURATION, idle_after, "--idle-after")
    if adapt is None:
        least = most = kinds.parse(kinds.whole(0), nodes or workers, "--nodes" if workers is None else "--workers")
    else:
        named, least, most = kinds.node_range(kinds.parse(kinds.RANGES, adapt, "--adapt")[0])
        if named and group not in (None, named):
            raise UsageError(f"--adapt names the group {named}, and --group {group}", "pass one of them")
        group = named or group
    found = lookup.find(job)
    with output.progress(f"job {found.job.id}") as show:
        run = waiting.until_ready(found, _READY_TIMEOUT, show)[0].run
    assert run
    if adapt is not None and idle is None:
        idle = scaling.cluster_settings(run).idle_after
    row, note = scaling.send_request(run, Size(least, most, workers is not None, idle), group)
    output.say(f"group {row.name} is to have {scaling.in_words(row.size)}; it has {text.count(row.nodes, 'node')}")
    if note:
        output.say(f"note: {note}")
