import json
from typing import Any

import click

from daskslurm import text
from daskslurm.cli import flags, output

_OPTIONS = (
    *("local", "mode", "device", "interface", "ucx_prefix", "local_directory", "rmm_pool_size"),
    *("security", "start_timeout", "env", "srun_arg", "config", "preset"),
)
_REPORTED = ("local", "mode", "device", "interface", "ucx_prefix", "rmm_pool_size", "security", "srun_arg")
_FINDING_KEYS = (
    "peer",
    "lanes",
    "library",
    "gpu",
    "gpu_error",
    "unreachable",
    "silent",
    "device_moved",
    "device_error",
)
_GROUPS_ABREAST = 2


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
    from daskslurm.errors import Status
    from daskslurm.plan import bandwidth as links
    from daskslurm.plan import diagnosis
    from daskslurm.plan.survey import Survey
    from daskslurm.report import conclusion
    from daskslurm.rundir.records import Purpose
    from daskslurm.settings.resolve import resolve

    settings = resolve(flags.given(values))
    result = start.start(settings, (), Purpose.BANDWIDTH if bandwidth else Purpose.SURVEY)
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
            "links": links.host_links(survey.measured),
            "gpu_links": links.gpu_links(survey.measured, survey.mode),
            "mode": survey.mode or None,
            "workers": {one.worker: _pick(one, *_FINDING_KEYS) for one in survey.findings},
            "failures": [_pick(one, "host", "phase", "cause", "fix", "tail") for one in result.outcome.failures],
            "settings": _pick(settings, *_REPORTED) | {"env": _telling(settings.env)},
        }
        if as_json:
            findings["slurm"] = _slurm_version()
            click.echo(json.dumps(findings, indent=2))
        else:
            _show(
                findings,
                list(diagnosis.TRAITS),
                diagnosis.groups(survey.nodes),
                bandwidth and not result.status,
            )
    if result.status or not modes:
        return conclusion.conclude(result.run, result.outcome)
    return Status.OK if modes[settings.mode]["works"] else Status.UNAVAILABLE


def _pick(item: object, *names: str) -> dict[str, object]:
    """Keys are spelt out, since scripts depend on them and our own records may change."""
    return {name: getattr(item, name) for name in names}


def _telling(variables: dict[str, str]) -> dict[str, str]:
    """A report is passed on, and the other variables may hold secrets."""
    from daskslurm.node.facts import TELLING_VARIABLES

    return {name: value for name, value in variables.items() if name.startswith(TELLING_VARIABLES)}


def _slurm_version() -> str | None:
    from daskslurm.errors import DaskSlurmError
    from daskslurm.slurm import commands

    try:
        return commands.run(["srun", "--version"]).stdout.strip()
    except DaskSlurmError:
        return None


def _node(node: Any) -> dict[str, object]:
    gpu_keys = ("uuid", "model", "memory", "nvlink", "id", "vendor", "driver", "cpus", "exclusive")
    return _pick(node, "cpus", "memory", "memlock", "versions", "kernel", "kernel_modules", "variables") | {
        "gpus": [_pick(gpu, *gpu_keys) for gpu in node.gpus],
        "gpu_problem": node.gpu_problem or None,
        "interfaces": [_pick(one, "name", "address", "kind", "speed") for one in node.interfaces],
        "rdma_ports": [_pick(port, "name", "state", "rate", "link_layer") for port in node.ports],
        "ucx": _pick(node.ucx, "libraries", "version", "verbs", "modules", "problem"),
        "spill": _pick(node.disk, "path", "filesystem", "free", "writable"),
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
        remark = "" if findings["links"] else ": not measured with one worker"
        click.echo(f"\nbandwidth, {findings['transport']}{remark}")
        for link in findings["links"]:
            click.echo(f"  {_link(link)}")
    if findings["gpu_links"]:
        click.echo("\nGPU to GPU")
        for link in findings["gpu_links"]:
            where = "inside a node" if link["same_node"] else "between nodes"
            click.echo(f"  {where}  {_link(link)}  {link['transport']}")


def _link(link: dict[str, Any]) -> str:
    rate = f"failed ({link['error']})" if link["error"] else f"{text.size(link['bytes_per_second'])}/s"
    return f"{link['from']} -> {link['to']}  {rate}" + ("  SLOW" if link["slow"] else "")
