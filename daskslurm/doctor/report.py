"""Build `doctor`'s report. Scripts depend on its keys, so they are spelt out and do not follow our records."""

from typing import Any

from daskslurm.doctor import diagnosis, links
from daskslurm.errors import DaskSlurmError
from daskslurm.node.facts import REPORTED_VARIABLES, NodeFacts
from daskslurm.plan.survey import Survey
from daskslurm.rundir.records import Outcome
from daskslurm.settings.options import Settings
from daskslurm.slurm import commands

_SETTING_KEYS = ("local", "mode", "device", "interface", "ucx_prefix", "rmm_pool_size", "security", "srun_arg")
_WORKER_KEYS = ("peer", "lanes", "library", "gpu", "gpu_error", "unreachable", "silent", "device_moved", "device_error")
_GPU_KEYS = ("uuid", "model", "memory", "nvlink", "id", "vendor", "driver", "cpus", "exclusive")


def build(survey: Survey, outcome: Outcome, settings: Settings) -> dict[str, Any]:
    # Users pass a report on, and the other variables may hold secrets.
    env = {name: value for name, value in settings.env.items() if name.startswith(REPORTED_VARIABLES)}
    return {
        "nodes": {node.name: _node(node) for node in survey.nodes},
        "odd": [*diagnosis.oddities(survey.nodes), *survey.warnings],
        "modes": diagnosis.modes(survey, settings),
        "transport": survey.transport or None,
        "links": links.host_links(survey.measured),
        "gpu_links": links.gpu_links(survey.measured, survey.mode),
        "mode": survey.mode or None,
        "workers": {one.worker: _pick(one, *_WORKER_KEYS) for one in survey.findings},
        "failures": [_pick(one, "host", "phase", "cause", "fix", "tail") for one in outcome.failures],
        "settings": _pick(settings, *_SETTING_KEYS) | {"env": env},
    }


def slurm_version() -> str | None:
    try:
        return commands.run(["srun", "--version"]).stdout.strip()
    except DaskSlurmError:
        return None


def _pick(item: object, *names: str) -> dict[str, object]:
    return {name: getattr(item, name) for name in names}


def _node(node: NodeFacts) -> dict[str, object]:
    return _pick(node, "cpus", "memory", "memlock", "versions", "kernel", "kernel_modules", "variables") | {
        "gpus": [_pick(gpu, *_GPU_KEYS) for gpu in node.gpus],
        "gpu_problem": node.gpu_problem or None,
        "interfaces": [_pick(one, "name", "address", "kind", "speed") for one in node.interfaces],
        "rdma_ports": [_pick(port, "name", "state", "rate", "link_layer") for port in node.ports],
        "ucx": _pick(node.ucx, "libraries", "version", "verbs", "modules", "problem"),
        "spill": _pick(node.disk, "path", "filesystem", "free", "writable"),
    }
