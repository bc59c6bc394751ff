import asyncio
from pathlib import Path

import pytest

from daskslurm.head.actions import StoreJournal
from daskslurm.head.files import Files
from daskslurm.rundir import journal, store
from daskslurm.rundir.journal import Error, TaskTotals
from daskslurm.rundir.paths import RunDirectory
from tests.unit.intervals import interval

SAMPLE = Path(__file__).with_name("format-1") / "journal.jsonl"


def test_the_sample_opens_wherever_its_last_line_is_cut(tmp_path):
    content, path = SAMPLE.read_bytes(), tmp_path / "journal.jsonl"
    path.write_bytes(content)
    whole = journal.read(path)
    total = journal.merge(whole)
    assert (total.tasks["fit"].done, total.tasks["fit"].failed) == (254, 6) and total.nodes and total.errors
    for end in range(content.rindex(b"\n", 0, -1) + 1, len(content)):
        path.write_bytes(content[:end])
        assert journal.read(path) == whole[:-1]


@pytest.mark.parametrize(("content", "count"), [("", 0), ("\0\0", 0), ('{"format": 1}\n{}\n[\n{}\n', 1)])
def test_a_damaged_journal_gives_what_comes_before_the_damage(tmp_path, content, count):
    (path := tmp_path / "journal.jsonl").write_text(content)
    assert len(journal.read(path)) == count


def test_a_newer_format_is_refused(tmp_path):
    (path := tmp_path / "journal.jsonl").write_text('{"format": 2}\n')
    with pytest.raises(store.Unreadable, match="newer"):
        journal.read(path)


def test_merging_bounds_the_names_and_loses_no_count():
    def one(number):
        name = f"task-{number}"
        tasks = {name: TaskTotals(2, 1, 1), "fit": TaskTotals(1, 1, 9)}
        return interval(5, 5 * number, tasks=tasks, errors={name: Error(name, name, "ValueError", "node01", 2)})

    compacted = journal.compact([one(number) for number in range(500)])
    total = journal.merge(compacted)
    assert len(compacted) <= 2 * journal.MOST_INTERVALS // 3 and (total.start, total.end) == (0, 2500)
    assert (len(total.tasks), len(total.errors)) == (journal.MOST_NAMES, journal.MOST_ERRORS)
    assert (total.of_tasks("done"), total.tasks["fit"].done) == (1500, 500)
    assert sum(error.count for error in total.errors.values()) == 1000


def test_the_file_is_whole_again_after_a_full_disk(tmp_path, monkeypatch):
    run, intervals = RunDirectory(tmp_path), tuple(interval(5, 5 * number) for number in range(5))

    def fill_disk(path, _):
        with open(path, "ab") as file:
            file.write(b'{"start"')
        raise OSError(28, "No space left on device")

    async def store_first(files, count):
        files.store_journal(StoreJournal(intervals[:count]))
        await files.flushed()
        return len(journal.read(run.journal_file))

    async def main():
        files = Files(run)
        assert [await store_first(files, count) for count in (1, 2)] == [1, 2]
        with monkeypatch.context() as patch:
            patch.setattr(journal, "append", fill_disk)
            assert await store_first(files, 3) == 2
        assert [await store_first(files, count) for count in (4, 5)] == [4, 5]

    asyncio.run(main())
    assert journal.read(run.journal_file) == list(intervals)
