"""How sizes, times, hosts and paths are written for people."""

import os
import signal
from collections.abc import Iterable, Mapping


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


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def ending(code: int) -> str:
    """How a process ended, from a return code that is negative for a signal."""
    if code >= 0:
        return f"exited with status {code}"
    known = -code in set(signal.Signals)
    return f"was killed by {signal.Signals(-code).name if known else f'signal {-code}'}"


def path(location: str | os.PathLike[str]) -> str:
    whole, home = os.fspath(location), os.path.expanduser("~")
    return "~" + whole.removeprefix(home) if whole.startswith(home + "/") else whole


def hosts(names: Iterable[str]) -> str:
    """node01, node02 -> node[01-02]"""
    distinct = set(names)
    if len(distinct) < 2:
        return "".join(distinct)
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet

    return str(NodeSet.fromlist(distinct, resolver=RESOLVER_NOGROUP))


def fold(by_host: Iterable[tuple[str, str]] | Mapping[str, str]) -> list[tuple[str, str]]:
    """Pairs of (host range, message), one for each distinct message, in order of first appearance."""
    groups: dict[str, list[str]] = {}
    for host, message in by_host.items() if isinstance(by_host, Mapping) else by_host:
        groups.setdefault(message, []).append(host)
    return [(hosts(names), message) for message, names in groups.items()]


def few(lines: list[str], most: int, rest: str = "") -> list[str]:
    """Keep a log short at any node count."""
    if len(lines) <= most:
        return lines
    return [*lines[: most - 1], f"and {len(lines) - most + 1} more{rest}"]


def nearest(word: str, candidates: Iterable[str], cutoff: float = 0.0) -> str | None:
    import difflib

    return next(iter(difflib.get_close_matches(word, list(candidates), n=1, cutoff=cutoff)), None)
