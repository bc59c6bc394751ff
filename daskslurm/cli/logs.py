import heapq
import io
import re
from collections.abc import Iterator
from pathlib import Path

import click

from daskslurm import text
from daskslurm.rundir import log_format

_STAMP = re.compile(log_format.STAMP)


@click.command("logs")
@click.argument("job", required=False)
@click.option("--node", "wanted", metavar="NODES", help="Only these, such as node03 or node[01-02].")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the cluster stops.")
@click.option(
    "--level",
    type=click.Choice(log_format.LEVELS, case_sensitive=False),
    help="Only Dask's records of this level or above.",
)
@click.option("--printed", is_flag=True, help="Only what tasks printed; with --level, both.")
def command(job: str | None, wanted: str | None, follow: bool, level: str | None, printed: bool) -> None:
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
    if request and found.run and nodes:
        logged = set(found.run.all_logs())
        hosts = {*request.nodes, *(name.partition("@")[0] for name in logged)}
        if strangers := nodes - hosts - logged:
            raise UsageError(f"job {request.job} has no node {text.hosts(strangers)}", f"it has {text.hosts(hosts)}")
    readers: dict[Path, _Reader] = {}
    for current in waiting.follow(found):
        last = not (follow and current.live)
        for node, path in (current.run.all_logs() if current.run else {}).items():
            if path not in readers and (not nodes or nodes & {node, node.partition("@")[0]}):
                readers[path] = _Reader(node, path, level, printed)
        for _, line in heapq.merge(*(reader.new_lines(last) for reader in readers.values()), key=lambda pair: pair[0]):
            click.echo(line)
        if last:
            return


class _Reader:
    def __init__(self, node: str, path: Path, level: str | None, printed: bool) -> None:
        self._node = node
        self._path = path
        self._shows_printed = printed or not level
        self._levels = log_format.LEVELS[log_format.LEVELS.index(level) :] if level else ()
        self._shows_other = not (level or printed)
        self._in_shown_record = self._shows_other
        self._offset = 0
        self._stamp = ""

    def new_lines(self, unfinished_too: bool) -> Iterator[tuple[str, str]]:
        """Yield each new line with its time. One with no time of its own, as in a traceback, gets that of the last."""
        with self._path.open("rb") as file:
            file.seek(self._offset)
            content = file.read()
        content = content if unfinished_too else content[: content.rfind(b"\n") + 1]
        self._offset += len(content)
        for line in io.StringIO(content.decode(errors="replace")):
            if match := _STAMP.match(line):
                self._stamp = match[0]
            if self._shows(line):
                for piece in log_format.unmarked(line).splitlines():
                    yield self._stamp, f"{self._node}: {piece}"

    def _shows(self, line: str) -> bool:
        if log_format.PRINTED.match(line):
            return self._shows_printed
        if match := log_format.LOGGED.match(line):
            self._in_shown_record = self._shows_other or match[1].lower() in self._levels
        return self._in_shown_record
