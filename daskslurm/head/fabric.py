"""The nodes' error counters, as lines for the job log and as the run's summary."""

from dataclasses import dataclass
from typing import Any

from daskslurm import codec, text
from daskslurm.node.counters import CONGESTION, LINK, OPERATION, RETRY, Change
from daskslurm.protocol.agent import Stopped

_WORST_FEW = 5
_WORST_FIRST = (LINK, OPERATION, RETRY, CONGESTION)


@dataclass(frozen=True)
class Fabric:
    lines: list[str]
    alarms: list[str]
    alarming_nodes: list[str]
    record: dict[str, Any]


def judge(nodes: list[str], reports: dict[str, Stopped], check: str) -> Fabric:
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
