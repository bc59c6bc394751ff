"""All that the head does with files. None of it runs on the loop."""

import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from daskslurm import text
from daskslurm.errors import DaskSlurmError
from daskslurm.head import command, events, script
from daskslurm.head.actions import Finish, Publish, StoreJournal
from daskslurm.process import program
from daskslurm.process.background import in_thread, in_time
from daskslurm.process.writer import STALL_TIMEOUT, Writer
from daskslurm.report import job_log
from daskslurm.rundir import journal, scheduler_file, store
from daskslurm.rundir.journal import Interval
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import Outcome, Purpose, Ready, Record, Request
from daskslurm.settings.options import Settings

# The script's directory may be on a slow mount, and all that reading it can gain is a second.
_SCAN_TIMEOUT = 2.0
_RECORD_SIZE = 4096  # This estimate bounds how many records wait for a stalled file system.


def local_ending_flag(spill: str) -> Path:
    return Path(spill, "ending")


class Files:
    def __init__(self, run: RunDirectory) -> None:
        self._run = run
        self._records = Writer()
        self.local = Writer()  # for the node's own disk, which must not wait for the home
        self._unwritten: deque[StoreJournal] = deque(maxlen=1)  # During a stall, only the latest is kept.
        self._last_written: tuple[Interval, ...] = ()

    async def prepare(self, request: Request, settings: Settings) -> events.Prepared:
        published = os.path.expandvars(settings.scheduler_file or "") or str(self._run.job.scheduler_file)

        def check() -> tuple[str, ...]:
            text.hosts(request.nodes)  # It imports a library on first use.
            self._run.reserve_space()
            if request.purpose is Purpose.UP and not settings.dry_run:
                scheduler_file.clear(Path(published))
                if request.command:
                    command.check(request.command, settings.env.get("PATH"))
            return program.import_paths(request.command, request.directory)

        import_paths = await self._records.run(check)
        scanned = await in_time(lambda: script.scan(request.command, request.directory), _SCAN_TIMEOUT, script.Script())
        return events.Prepared(replace(scanned, import_paths=import_paths), published)

    async def list_logs(self) -> events.LogsListed:
        with suppress(store.StaleFileError):
            return events.LogsListed(frozenset(await in_thread(self._run.logs)))
        return events.LogsListed(frozenset())

    def _put(self, write: Callable[[], None], size: int = 0) -> None:
        def attempt() -> None:
            with suppress(DaskSlurmError):  # The nodes' last messages tell of a full disk.
                write()

        self._records.put(attempt, size)

    def store(self, record: Record) -> None:
        self._put(lambda: self._run.write(record), _RECORD_SIZE)

    def store_journal(self, action: StoreJournal) -> None:
        self._unwritten.append(action)
        self._records.put(self._write_journal)

    def _write_journal(self) -> None:
        """Append the last interval if the file has all the others, and otherwise write the file anew."""
        if not self._unwritten:
            return
        intervals, before, self._last_written = self._unwritten.popleft().intervals, self._last_written, ()
        with suppress(OSError):  # The next write makes up for it.
            if before and len(intervals) == len(before) + 1 and intervals[-2] is before[-1]:
                journal.append(self._run.journal_file, intervals[-1])
            else:
                journal.write(self._run.journal_file, intervals)
            self._last_written = intervals

    async def publish(self, action: Publish) -> events.Published:
        def write() -> None:
            self._run.write(action.ready)  # This comes first, so that whoever is left can withdraw the scheduler file.
            scheduler_file.publish(action.ready)
            self._run.write(action.progress)

        await self._records.run(write)
        return events.Published()

    def withdraw(self, ready: Ready) -> None:
        self._put(lambda: scheduler_file.withdraw(ready))

    def set_ending(self, value: bool, spill: str) -> None:
        def set_flag(path: Path, reader: str) -> None:
            try:
                path.touch(0o600) if value else path.unlink(missing_ok=True)
            except OSError as error:
                job_log.say(f"warning: daskslurm.ending() cannot be changed for {reader}: {error.strerror}")

        self._records.put(lambda: set_flag(self._run.ending_flag, "tasks"))
        if spill:
            self.local.put(lambda: set_flag(local_ending_flag(spill), "the command"))

    def finish(self, action: Finish, outcome: Outcome) -> None:
        if action.summary:
            self._put(lambda: store.write_record(self._run.summary_file, action.summary))
        self._put(lambda: self._run.write(outcome))
        self._put(self._run.release_space)

    async def flushed(self) -> None:
        await self._records.flushed(STALL_TIMEOUT)
