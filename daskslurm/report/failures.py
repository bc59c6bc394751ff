"""Turn failures, in any order, into one report with the root cause last."""

from collections.abc import Iterable
from dataclasses import dataclass

from daskslurm import text
from daskslurm.errors import DaskSlurmError
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import Failure, Outcome, Phase

_ORDER = {phase.value: index for index, phase in enumerate(Phase)}


@dataclass(frozen=True)
class Group:
    """These hosts have failed in the same way."""

    first: Failure
    hosts: tuple[str, ...]


def _precedence(failure: Failure) -> tuple[object, ...]:
    phase = _ORDER.get(failure.phase, len(_ORDER))
    return failure.consequence, phase, failure.time, failure.host, failure.cause, failure.fix, failure.status


def rank(failures: Iterable[Failure]) -> list[Group]:
    """Group equal failures, with the root cause first."""
    groups: dict[tuple[object, ...], list[Failure]] = {}
    for failure in sorted(failures, key=_precedence):
        groups.setdefault((failure.phase, failure.cause, failure.fix, failure.status), []).append(failure)
    return [Group(same[0], tuple(sorted({failure.host for failure in same}))) for same in groups.values()]


def short_notice(root: Group) -> str:
    """Return the line with which the other nodes refer to the root cause."""
    whose = "its log" if len(root.hosts) == 1 else "their logs"
    return f"{text.hosts(root.hosts)} failed while {root.first.phase}; see {whose}"


def failure_report(outcome: Outcome, run: RunDirectory) -> list[str]:
    root, *others = rank(outcome.failures)
    first = root.first
    also = [f"{text.hosts(other.hosts)}: {other.first.cause}" for other in others if not other.first.consequence]
    log = run.log(first.host) if first.host in run.logs() else run.path
    rows = [
        *(("also", line) for line in text.few(also, 4)),
        *(("note", line) for line in text.few(list(outcome.notes), 6)),
        ("cause", first.cause),
        *([("fix", first.fix)] if first.fix else []),
        ("log", text.path(log)),
    ]
    return [
        *([f"last lines from {first.host}:"] if first.tail else []),
        *(f"  | {line}" for line in first.tail),
        f"failed on {text.hosts(root.hosts)} while {first.phase} (exit {outcome.status})",
        *(f"  {label:<6} {value}" for label, value in rows),
    ]


def closing_lines(outcome: Outcome, run: RunDirectory) -> list[str]:
    if outcome.failures:
        return [*outcome.lines, *failure_report(outcome, run)]
    notes = text.few([f"note: {note}" for note in outcome.notes], 6)
    return [
        *outcome.lines,
        *notes,
        f"{outcome.reason} (exit {outcome.status}); logs in {text.path(run.path)}",
    ]


def as_error(outcome: Outcome, run: RunDirectory) -> DaskSlurmError:
    """Return the error for a caller that was waiting for a cluster that has ended."""
    if not outcome.failures:
        return DaskSlurmError(f"the cluster of job {run.job.id} has ended: {outcome.reason}", "start a new one")
    root = rank(outcome.failures)[0]
    where = f"job {run.job.id} failed on {text.hosts(root.hosts)} while {root.first.phase}"
    fix = "; ".join(filter(None, [root.first.fix, f"logs in {text.path(run.path)}"]))
    return DaskSlurmError(f"{where}: {root.first.cause}", fix, outcome.status)
