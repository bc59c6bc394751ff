import heapq
import re
from collections.abc import Iterator
from pathlib import Path

import click

from daskslurm import text

_STAMP = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3}")


@click.command("logs")
@click.argument("job", required=False)
@click.option("--node", "wanted", metavar="NODES", help="Only these, such as node03 or node[01-02].")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the cluster stops.")
def command(job: str | None, wanted: str | None, follow: bool) -> None:
    """Print the nodes' logs, merged by time.

    \b
    Example:
      daskslurm logs 4711 --node node03 -f
    """
    from daskslurm.errors import DaskSlurmError, UsageError
    from daskslurm.jobs import lookup, waiting
    from daskslurm.rundir.records import Request
    from daskslurm.slurm import task

    found = lookup.find(job, ended_too=True)
    if not found.run and not found.live:
        raise waiting.why_gone(found)
    if not found.run and not follow:
        raise DaskSlurmError(f"job {found.job.id} has no logs yet: {waiting.describe(found)}", "pass -f to wait")
    nodes = set(task.expand(wanted or ""))
    request = found.run.read(Request) if found.run else None
    if request and (strangers := nodes - set(request.nodes)):
        raise UsageError(
            f"job {request.job} has no node {text.hosts(strangers)}", f"it has {text.hosts(request.nodes)}"
        )
    readers: dict[Path, _Reader] = {}
    for now in waiting.follow(found):
        last = not (follow and now.live)
        for node, path in (now.run.logs() if now.run else {}).items():
            if path not in readers and (not nodes or node in nodes):
                readers[path] = _Reader(node, path)
        for _, line in heapq.merge(*(reader.new_lines(last) for reader in readers.values()), key=lambda pair: pair[0]):
            click.echo(line)
        if last:
            return


class _Reader:
    def __init__(self, node: str, path: Path) -> None:
        self._node = node
        self._path = path
        self._offset = 0
        self._stamp = ""

    def new_lines(self, unfinished_too: bool) -> Iterator[tuple[str, str]]:
        """A line with no time of its own, such as a traceback's, stays with the one above it."""
        with self._path.open("rb") as file:
            file.seek(self._offset)
            content = file.read()
        content = content if unfinished_too else content[: content.rfind(b"\n") + 1]
        self._offset += len(content)
        for line in content.decode(errors="replace").splitlines():
            if match := _STAMP.match(line):
                self._stamp = match[0]
            yield self._stamp, f"{self._node}: {line}"
