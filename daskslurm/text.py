"""Write sizes, times, hosts and paths for people."""

import os
import signal
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def size(count: float) -> str:
    units = ["B", "KiB", "MiB", "GiB", "TiB"]
    while abs(count) >= 1024 and len(units) > 1:
        count, units = count / 1024, units[1:]
    return f"{round(count, 1 if count < 100 else None):g} {units[0]}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{round(seconds, 1):g} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def hours(seconds: float, resource: str, beside: float = 0) -> str:
    """Write an amount such as 3.2 core-hours or 40 core-seconds, in the unit of any larger one `beside` it."""
    if max(seconds, beside) < 3600:
        return f"{seconds:,.0f} {resource}-seconds"
    return f"{seconds / 3600:,.1f} {resource}-hours"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def ending(code: int) -> str:
    """Say how a process ended, given a return code that is negative for a signal."""
    if code >= 0:
        return f"exited with status {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    return f"was killed by {name}"


def exception(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def one_line(words: str, most: int = 200) -> str:
    """Shorten a user's text, and keep its control characters from acting on a terminal or a log."""
    shown = "".join(character if character.isprintable() else " " for character in words[:most])
    return f"{shown}..." if len(words) > most else shown


def path(location: str | os.PathLike[str]) -> str:
    whole, home = os.fspath(location), os.path.expanduser("~")
    return "~" + whole.removeprefix(home) if whole.startswith(home + "/") else whole


def hosts(names: Iterable[str]) -> str:
    """Fold host names into a range, so that node01 and node02 become node[01-02]."""
    distinct = set(names)
    if len(distinct) < 2:
        return "".join(distinct)
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet

    return str(NodeSet.fromlist(distinct, resolver=RESOLVER_NOGROUP))


def fold(by_host: Iterable[tuple[str, T]] | Mapping[str, T]) -> list[tuple[str, T]]:
    """Return a (host range, value) pair for each distinct value, in order of first appearance."""
    groups: dict[T, list[str]] = {}
    for host, message in by_host.items() if isinstance(by_host, Mapping) else by_host:
        groups.setdefault(message, []).append(host)
    return [(hosts(names), message) for message, names in groups.items()]


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def few(lines: list[str], most: int, rest: str = "") -> list[str]:
    """Return at most `most` lines, so that a log stays short at any node count."""
    if len(lines) <= most:
        return lines
    return [*lines[: most - 1], f"and {len(lines) - most + 1} more{rest}"]


def nearest(word: str, candidates: Iterable[str], cutoff: float = 0.0) -> str | None:
    import difflib

    return next(iter(difflib.get_close_matches(word, list(candidates), n=1, cutoff=cutoff)), None)


def failed_call(error: Exception) -> str:
    """Describe the error of a call to another process. A time-out has no message of its own."""
    return f"{type(error).__name__}: {error}" if str(error) else "no answer"
