"""A plan in words."""

import json
from collections.abc import Callable, Iterator

from daskslurm import text
from daskslurm.node.facts import TELLING_VARIABLES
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
    threads = _span([worker.threads for worker in node.workers], str)
    limits = [worker.memory for worker in node.workers]
    each = ["1 thread" if threads == "1" else f"{threads} threads", _span(limits) if any(limits) else "no memory limit"]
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


def overview(plan: Plan, warnings: list[str], most: int) -> list[str]:
    size = f"{text.count(len(plan.nodes), 'node')}, {text.count(plan.worker_count, 'worker')}"
    return [
        f"{size}, {mode(plan)}, network {plan.network}",
        *([] if plan.shared.job else [f"  {plan.head.name}: scheduler"]),
        *shapes(plan, most),
        *(f"warning: {line}" for line in text.few([*plan.warnings, *warnings], most, "; see --dry-run")),
    ]


def roles(plan: Plan, settings: Settings) -> Iterator[str]:
    """Each role's effective settings, for --dry-run."""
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
        if plan.shared.fork and (modules := plan.shared.collections + plan.shared.preload):
            yield f"  preload {', '.join(modules)}"
        yield block
    yield f"command on {plan.head.name}"
    yield from _role(plan.command_role, given)


def _role(role: Role, given: set[str]) -> Iterator[str]:
    """A job log is often readable by others, so what the user gave is left out, but for Dask's own numbers."""
    for name, value in sorted(role.env.items()):
        hidden = name in given and not name.startswith(TELLING_VARIABLES)
        yield f"  env     {name}={_HIDDEN if hidden else value}"
    for label, values in (("set", role.config), ("option", role.options)):
        for key, setting in sorted(values.items()):
            dasks = label == "option" or key.startswith("distributed.")
            hidden = key in given and not (
                isinstance(setting, bool | None) or (dasks and isinstance(setting, int | float))
            )
            yield f"  {label:<7} {key}={_HIDDEN if hidden else json.dumps(setting, ensure_ascii=False)}"
