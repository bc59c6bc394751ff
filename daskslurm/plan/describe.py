"""Describe a plan for the job log and for `--dry-run`."""

import json
from collections.abc import Callable, Iterator

from daskslurm import text
from daskslurm.node.facts import REPORTED_VARIABLES
from daskslurm.plan.model import NodePlan, Plan, Role
from daskslurm.settings import kinds
from daskslurm.settings.options import OPTIONS, Settings

_HIDDEN = "(hidden)"


def _span(values: list[int], show: Callable[[int], str] = text.size) -> str:
    low, high = (show(value) for value in (min(values), max(values)))
    return low if low == high else f"{low} to {high}"


def workers(node: NodePlan) -> str:
    if not node.workers:
        return "no workers"
    threads = [worker.threads for worker in node.workers]
    limits = [worker.memory for worker in node.workers]
    each = [
        "1 thread" if max(threads) == 1 else f"{_span(threads, str)} threads",
        _span(limits) if any(limits) else "no memory limit",
    ]
    gpus = [worker.gpu for worker in node.workers if worker.gpu]
    if gpus and gpus[0].plain:
        return f"{text.count(len(gpus), 'plain GPU worker')} ({', '.join(each)})"
    if gpus:
        pools = [gpu.pool for gpu in gpus]
        each.append(f"RMM pool {_span(pools)}" if any(pools) else "no RMM pool")
        if any(gpu.pool_maximum for gpu in gpus):
            each.append(f"at most {_span([gpu.pool_maximum for gpu in gpus])}")
        if any(gpu.spill_at for gpu in gpus):
            each.append(f"GPU spills at {_span([gpu.spill_at for gpu in gpus])}")
    return f"{text.count(len(node.workers), 'GPU worker' if gpus else 'worker')} ({', '.join(each)})"


def mode(plan: Plan) -> str:
    return f"mode {plan.shared.mode}" + (f" (auto: {plan.reason})" if plan.reason else "")


def shapes(plan: Plan, most: int) -> list[str]:
    folded = text.fold({name: workers(node) for name, node in plan.nodes.items()})
    return [f"  {line}" for line in text.few([f"{hosts}: {shape}" for hosts, shape in folded], most, " shapes")]


def headline(plan: Plan) -> str:
    size = f"{text.count(len(plan.nodes), 'node')}, {text.count(plan.worker_count, 'worker')}"
    return f"{size}, {mode(plan)}, network {plan.network}"


def overview(plan: Plan, warnings: list[str], most: int) -> list[str]:
    return [
        headline(plan),
        *([] if plan.shared.job else [f"  {plan.head.name}: scheduler"]),
        *shapes(plan, most),
        *dict.fromkeys(f"  {note}" for node in plan.nodes.values() for note in node.notes),
        *(f"warning: {line}" for line in text.few([*plan.warnings, *warnings], most, "; see --dry-run")),
    ]


def roles(plan: Plan, settings: Settings) -> Iterator[str]:
    """Yield each role's effective settings, for --dry-run."""
    secret = [name for name, option in OPTIONS.items() if option.kind in kinds.MAY_BE_SECRET]
    given = {key for name in secret for key in getattr(settings, name)}
    yield f"scheduler on {plan.head.name}"
    addresses = dict.fromkeys([plan.shared.published_address, plan.head.address])
    yield f"  listens {', '.join(f'{plan.shared.protocol}://{address}' for address in addresses)}"
    yield from _role(plan.scheduler_role, given)
    described = {
        name: "\n".join([f"  spills  under {node.spill_parent}", *_role(node.worker_role, given)])
        for name, node in plan.nodes.items()
    }
    for hosts, block in text.fold(described):
        yield f"workers on {hosts}"
        yield f"  listen  {plan.shared.worker_protocol}://"
        if modules := (plan.shared.collections if plan.shared.fork else ()) + plan.shared.preload:
            yield f"  preload {', '.join(modules)}"
        yield block
    yield f"command on {plan.head.name}"
    yield from _role(plan.command_role, given)


def _role(role: Role, given: set[str]) -> Iterator[str]:
    """Yield a role's settings. Others can often read a job log, so values that may be secret are hidden."""
    for name, value in sorted(role.env.items()):
        hidden = name in given and not name.startswith(REPORTED_VARIABLES)
        yield f"  env     {name}={_HIDDEN if hidden else value}"
    for key, setting in sorted(role.config.items()):
        yield f"  set     {key}={_shown(setting, key in given, is_dasks=key.startswith('distributed.'))}"
    for key, setting in sorted(role.options.items()):
        yield f"  option  {key}={_shown(setting, key in given, is_dasks=True)}"


def _shown(value: object, is_given: bool, is_dasks: bool) -> str:
    harmless = isinstance(value, bool | None) or (is_dasks and isinstance(value, int | float))
    return _HIDDEN if is_given and not harmless else json.dumps(value, ensure_ascii=False)
