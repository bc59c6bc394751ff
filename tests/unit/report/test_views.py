"""The report, its page and `top` stay small at any size, and show users' text as text."""

import io
from html.parser import HTMLParser

import pytest
from rich.console import Console

from daskslurm.report import page, top
from daskslurm.report.job_report import JobReport
from daskslurm.rundir.journal import Error, Running, TaskTotals
from daskslurm.rundir.records import JobRow
from tests.unit.intervals import interval

MARKUP = "[/red]<script>'\"&"


@pytest.fixture(scope="module")
def report():
    names = [MARKUP, *(f"{'long' * 19}{number}" for number in range(90))]
    fields = {
        "tasks": {name: TaskTotals(10**6, 5, 10**5 - index, 9) for index, name in enumerate(names)},
        "left": dict.fromkeys(names, 10**6),
        "errors": {name: Error(name, name, f"ValueError: {name}", "node0001", 5) for name in names[:15]},
        "running": tuple(Running(name, "node0001", 1e4) for name in names[:10]),
        "jobs": {str(job): (0, 50) for job in range(300)},
        "node": {"memory": 2**39, "limit": 2**40, "spilled": 2**33, "on_disk": 2**33, "working": 0},
    }
    return JobReport("7", "running", [interval(start=start, nodes=1000, **fields) for start in (0, 100)], None, True)


def test_top_fits_a_small_terminal_with_1000_nodes(report):
    console = Console(file=io.StringIO(), width=80)
    console.print(
        top.frame(report, [JobRow(str(job), "gpu", "queued", 1, reason="Priority") for job in range(9)], 60, 24)
    )
    shown = console.file.getvalue()
    assert len(shown.splitlines()) <= 24 and max(map(len, shown.splitlines())) <= 80
    expected = (MARKUP, "60 s left", "all 1,000", "2,000,000", "512 GiB of 1 TiB", "Priority", "2:46:40")
    assert [one for one in expected if one not in shown] == [], shown


def test_the_report_fits_a_screen(report):
    lines = report.lines(110)
    assert len(lines) < 30 and max(map(len, lines)) <= 110 and MARKUP in "".join(lines)


def test_the_page_has_no_markup_of_the_user_and_loads_nothing(report):
    tags, words, parser = set(), [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *(name for name, _ in attributes)])
    parser.handle_data = words.append
    parser.feed(content := page.page(report))
    assert not tags & {"script", "src", "href", "link"} and f"ValueError: {MARKUP}" in "".join(words)
    assert "rect" in tags and len(content) < 100_000
