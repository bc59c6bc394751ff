"""The nodes' error counters, as lines for the job log and as the run's summary."""

from dataclasses import dataclass
from typing import Any

from daskslurm import codec, text
from daskslurm.head.state import ClusterState, HeadState
from daskslurm.node.counters import CONGESTION, LINK, OPERATION, RETRY, Change
from daskslurm.protocol.agent import Stopped
from daskslurm.protocol.member import JobStopped

_WORST_FEW = 5
_WORST_FIRST = (LINK, OPERATION, RETRY, CONGESTION)


@dataclass(frozen=True)
class Fabric:
    lines: list[str]
    alarms: list[str]
    alarming_nodes: list[str]
    record: dict[str, Any]


def of_cluster(state: HeadState) -> Fabric:
    """Judge the counters of the head's own nodes, and of the jobs that have joined it."""
    assert state.plan
    reports = {node.name: node.stopped for node in state.members() if node.stopped}
    history = state.autoscale.history if isinstance(state, ClusterState) else []
    jobs = {job.id: job.left for job in history if job.capacity}
    alarms_elsewhere = any(left and left.alarms for left in jobs.values())
    return with_jobs(judge(list(state.plan.nodes), reports, state.settings.fabric_check, alarms_elsewhere), jobs)


def judge(nodes: list[str], reports: dict[str, Stopped], check: str, alarms_elsewhere: bool = False) -> Fabric:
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
    if checked and not alarms and not alarms_elsewhere:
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


def with_jobs(own: Fabric, jobs: dict[str, JobStopped | None]) -> Fabric:
    """Add what the jobs that have joined found on their nodes. One that was lost has told nothing."""
    if not jobs or "compared" not in own.record:
        return own
    records = {job: left.fabric for job, left in jobs.items() if left and left.fabric and left.fabric["checked"]}
    alarms = [f"{alarm} in job {job}" for job, left in jobs.items() if left for alarm in left.alarms]
    changes = [change | {"job": job} for job, record in records.items() for change in record["changes"]]
    compared = sum(record["compared"] for record in records.values())
    lines = text.few(alarms, _WORST_FEW, " in summary.json")
    if records and not alarms and not own.alarms:
        lines.append(
            f"{text.count(compared, 'counter')} in {text.count(len(records), 'further job')} compared, all quiet"
        )
    if unchecked := [job for job in jobs if job not in records]:
        lines.append(f"not checked in job {', '.join(text.few(unchecked, 8))}")
    record = own.record | {
        "checked": own.record["checked"] or bool(records),
        "compared": own.record["compared"] + compared,
        "changes": [*own.record["changes"], *changes],
        "unchecked_jobs": unchecked,
    }
    nodes = sorted({*own.alarming_nodes, *(change["node"] for change in changes if change["alarming"])})
    return Fabric([*own.lines, *(f"fabric: {line}" for line in lines)], [*own.alarms, *alarms], nodes, record)


def _severity(change: Change) -> tuple[int, int]:
    return _WORST_FIRST.index(change.kind), -change.rise


def _describe(node: str, change: Change) -> str:
    device, _, port = change.device.partition(":")
    where = f"{device} port {port}" if port else device
    bound = f" or more, {change.note}" if change.note else ""
    return f"{node} {where} {change.counter} +{change.rise}{bound} ({change.kind})"
