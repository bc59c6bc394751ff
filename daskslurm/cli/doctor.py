import json
from typing import Any

import click

from daskslurm.cli import flags, output

_OPTIONS = (
    *("local", "mode", "device", "interface", "ucx_prefix", "local_directory", "rmm_pool_size"),
    *("security", "start_timeout", "env", "srun_arg", "config", "preset"),
)


@click.command("doctor")
@click.option("--bandwidth", is_flag=True, help="Start a cluster, and measure links between nodes and between GPUs.")
@click.option("--json", "as_json", is_flag=True, help="For scripts.")
@flags.add(_OPTIONS)
def command(bandwidth: bool, as_json: bool, **values: Any) -> int:
    """Check every node, and say what each mode would do.

    The exit status is 69 if the chosen mode would be refused.

    \b
    Example:
      salloc -N 4 daskslurm doctor --bandwidth
    """
    from daskslurm.cli import start
    from daskslurm.doctor import display, report
    from daskslurm.errors import Status
    from daskslurm.plan.survey import Survey
    from daskslurm.report import conclusion
    from daskslurm.rundir.records import Purpose
    from daskslurm.settings.resolve import resolve

    settings = resolve(flags.given(values))
    result = start.start(settings, (), Purpose.BANDWIDTH if bandwidth else Purpose.SURVEY)
    if not (result.run and result.outcome):
        return result.status
    survey = result.run.read(Survey)
    if not survey:
        return conclusion.conclude(result.run, result.outcome)
    found = report.build(survey, result.outcome, settings)
    if as_json:
        click.echo(json.dumps(found | {"slurm": report.slurm_version()}, indent=2))
    else:
        for headers, rows in display.node_tables(survey.nodes):
            output.table(headers, rows)
            click.echo()
        for line in display.lines(found, measured=bandwidth and not result.status):
            click.echo(line)
    if result.status:
        return conclusion.conclude(result.run, result.outcome)
    return Status.OK if found["modes"][settings.mode]["works"] else Status.UNAVAILABLE
