import json
from typing import Any

import click

from daskslurm import text
from daskslurm.cli import flags, output

_OPTIONS = (
    *("local", "mode", "device", "interface", "ucx_prefix", "local_directory", "rmm_pool_size"),
    *("security", "start_timeout", "env", "srun_arg", "config", "preset"),
)
_GROUPS_ABREAST = 2


@click.command("doctor")
@click.option("--bandwidth", is_flag=True, help="Start a cluster, and measure each link of a ring of the nodes.")
@click.option("--json", "as_json", is_flag=True, help="For scripts.")
@flags.add(_OPTIONS)
def command(bandwidth: bool, as_json: bool, **values: Any) -> int:
    """Check every node, and say what each mode would do.

    The exit status is 69 if the chosen mode would be refused.

    \b
    Example:
      salloc -N 4 daskslurm doctor --bandwidth
    """
    from daskslurm.errors import Status
    from daskslurm.plan import diagnosis
    from daskslurm.settings.resolve import resolve
    from daskslurm.supervise import aftermath, start
    from daskslurm.supervise.startup import Survey

    settings = resolve(flags.given(values))
    result = start.start(settings, (), "bandwidth" if bandwidth else "survey")
    if not (result.run and result.outcome):
        return result.status
    modes = {}
    if survey := result.run.read(Survey):
        modes = diagnosis.modes(survey.nodes, survey.network, survey.network_problem, settings)
        findings = {
            "nodes": {node.name: _node(node) for node in survey.nodes},
            "odd": [*diagnosis.oddities(survey.nodes), *survey.warnings],
            "modes": modes,
            "transport": survey.transport or None,
            "links": diagnosis.links(survey.rates),
        }
        if as_json:
            click.echo(json.dumps(findings, indent=2))
        else:
            _show(
                findings,
                list(diagnosis.TRAITS),
                diagnosis.groups(survey.nodes),
                bandwidth and not result.status,
            )
    if result.status or not modes:
        return aftermath.conclude(result.run, result.outcome)
    return Status.OK if modes[settings.mode]["works"] else Status.UNAVAILABLE


def _node(node: Any) -> dict[str, object]:
    """Spelt out, since scripts depend on these keys and our own records may change."""

    def pick(item: object, *names: str) -> dict[str, object]:
        return {name: getattr(item, name) for name in names}

    return pick(node, "cpus", "memory", "memlock", "versions") | {
        "gpus": [pick(gpu, "uuid", "model", "memory", "nvlink") for gpu in node.gpus],
        "interfaces": [pick(one, "name", "address", "kind", "speed") for one in node.interfaces],
        "rdma_ports": [pick(port, "name", "state", "rate", "link_layer") for port in node.ports],
        "ucx": pick(node.ucx, "libraries", "version", "verbs"),
        "spill": pick(node.disk, "path", "filesystem", "free", "writable"),
    }


def _show(findings: dict[str, Any], labels: list[str], groups: dict[str, list[str]], measured: bool) -> None:
    ranges = list(groups)
    for first in range(0, len(ranges), _GROUPS_ABREAST):
        shown = ranges[first : first + _GROUPS_ABREAST]
        output.table(["", *shown], list(zip(labels, *(groups[hosts] for hosts in shown), strict=True)))
        click.echo()
    for mode, verdict in findings["modes"].items():
        click.echo(f"{mode:<7} {'' if verdict['works'] else 'refused: '}{verdict['detail']}")
        if verdict["fix"]:
            click.echo(f"        fix: {verdict['fix']}")
    warnings = dict.fromkeys(line for verdict in findings["modes"].values() for line in verdict["warnings"])
    for label, lines in (("warning", warnings), ("odd", findings["odd"])):
        for line in lines:
            click.echo(f"{label}: {line}")
    if measured:
        click.echo(f"\nbandwidth, {findings['transport']}" + ": not measured with one worker" * (not findings["links"]))
        for link in findings["links"]:
            rate = f"{text.size(link['bytes_per_second'])}/s"
            click.echo(f"  {link['from']} -> {link['to']}  {rate}" + "  SLOW" * link["slow"])
