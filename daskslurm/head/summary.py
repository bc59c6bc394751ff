"""What the nodes report as they stop, as lines for the job log and as the run's summary."""

from dataclasses import dataclass
from typing import Any

from daskslurm import codec, text
from daskslurm.node.counters import CONGESTION, LINK, OPERATION, RETRY, Change
from daskslurm.plan.model import Plan
from daskslurm.protocol.agent import Stopped

_WORST_FEW = 5
_WORST_FIRST = (LINK, OPERATION, RETRY, CONGESTION)
# Shorter runs are mostly start-up, and say nothing of the job's size.
_HINT_AFTER = 60.0


@dataclass(frozen=True)
class Fabric:
    lines: list[str]
    alarms: list[str]
    alarming_nodes: list[str]
    record: dict[str, Any]


def fabric(nodes: list[str], reports: dict[str, Stopped], check: str) -> Fabric:
    if check == "off":
        return Fabric(["fabric: not checked (--fabric-check off)"], [], [], {"checked": False})
    results = {name: counters for name, report in reports.items() if (counters := report.counters)}
    checked = [name for name, result in results.items() if result.compared]
    unchecked = sorted(set(nodes) - set(checked))
    changes = [(name, change) for name, result in results.items() for change in result.changes]
    rises = sorted((pair for pair in changes if pair[1].alarming), key=lambda pair: _severity(pair[1]))
    alarms = [_describe(*pair) for pair in rises]
    lines = text.few(alarms, _WORST_FEW, " in summary.json")
    compared = sum(result.compared for result in results.values())
    parts = []
    if checked and not alarms:
        parts.append(f"{text.count(compared, 'counter')} on {text.count(len(checked), 'node')} compared, all quiet")
    for note in ("saturated", "reset", "unreadable"):
        if unknown := sum(change.note == note for _, change in changes):
            parts.append(f"{unknown} {note}, so not known")
    if unchecked:
        parts.append(f"not checked on {text.hosts(unchecked)} (no counter was read)")
    record = {
        "checked": bool(checked),
        "compared": compared,
        "unchecked_nodes": unchecked,
        "changes": [{"node": name, **codec.plain(change), "alarming": change.alarming} for name, change in changes],
    }
    if parts:
        lines = [*lines, "; ".join(parts)]
    return Fabric([f"fabric: {line}" for line in lines], alarms, sorted({name for name, _ in rises}), record)


def _severity(change: Change) -> tuple[int, int]:
    return _WORST_FIRST.index(change.kind), -change.rise


def _describe(node: str, change: Change) -> str:
    device, _, port = change.device.partition(":")
    where = f"{device} port {port}" if port else device
    bound = f" or more, {change.note}" if change.note else ""
    return f"{node} {where} {change.counter} +{change.rise}{bound} ({change.kind})"


def usage(plan: Plan, reports: dict[str, Stopped], ready_after: float, served: float) -> dict[str, Any]:
    figures = [report.workers for report in reports.values() if report.workers]
    threads = sum(worker.threads for name in reports for worker in plan.nodes[name].workers)
    fullest = max(figures, key=lambda one: one.peak_memory / (one.memory_limit or 1), default=None)
    scheduler = reports.get(plan.head.name, Stopped()).scheduler
    has_gpus = any(worker.gpu for node in plan.nodes.values() for worker in node.workers)
    return {
        "ready_seconds": ready_after,
        "served_seconds": served,
        "threads": threads,
        "cpu_use": sum(one.cpu_seconds for one in figures) / (threads * served) if figures and served > 1 else None,
        "peak_worker_memory": fullest.peak_memory if fullest else None,
        "worker_memory_limit": fullest.memory_limit if fullest else None,
        "spilled_bytes": scheduler.spilled if scheduler else None,
        "gpu_use": scheduler.gpu_use if scheduler and has_gpus else None,
    }


def usage_lines(figures: dict[str, Any]) -> list[str]:
    parts = [
        f"{text.duration(figures['ready_seconds'])} to start",
        f"up for {text.duration(figures['served_seconds'])}",
    ]
    if figures["cpu_use"] is not None:
        parts.append(f"CPU {figures['cpu_use']:.0%} of {text.count(figures['threads'], 'thread')}")
    if figures["gpu_use"] is not None:
        parts.append(f"GPU {figures['gpu_use']:.0%}")
    if figures["peak_worker_memory"]:
        limit = f" of {text.size(figures['worker_memory_limit'])}" if figures["worker_memory_limit"] else ""
        parts.append(f"peak worker memory {text.size(figures['peak_worker_memory'])}{limit}")
    if figures["spilled_bytes"] is not None:
        parts.append(f"{text.size(figures['spilled_bytes'])} spilled")
    lines = [f"summary: {', '.join(parts)}"]
    if advice := hint(figures):
        lines.append(f"hint: {advice}")
    return lines


def hint(figures: dict[str, Any]) -> str:
    limit = figures["worker_memory_limit"] or 0
    fullness = (figures["peak_worker_memory"] or 0) / limit if limit else 0
    if fullness > 0.9 or (limit and (figures["spilled_bytes"] or 0) > limit):
        return "workers ran short of memory; ask for more --mem or more nodes"
    busiest = max(figures["cpu_use"] or 0, figures["gpu_use"] or 0)
    if figures["cpu_use"] is not None and figures["served_seconds"] > _HINT_AFTER and busiest < 0.15 and fullness < 0.4:
        return "workers were mostly idle, with memory to spare; a smaller job would cost less"
    return ""
