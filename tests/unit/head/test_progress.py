"""The job log's lines about the work, and the journal that the head keeps."""

import itertools
import math

import pytest

from daskslurm import text
from daskslurm.head import actions, journal, progress
from daskslurm.rundir.journal import MOST_INTERVALS, Error, TaskTotals
from tests.unit.head.simulation import World
from tests.unit.intervals import interval


def run(seconds, sample, every=1, limit=math.inf):
    """Return the head's state and its actions with their times, after `sample(now)` has come at each interval."""
    state, done = World().state, []
    state.ready_at, state.limit.ends_at = 0, limit
    for now in range(every, seconds + 1, every):
        step = actions.ClusterStep(state, now)
        journal.add(step, totals := sample(now))
        progress.on_sample(step, totals)
        done += [(now, action) for action in step.actions]
    return state, done


def lines(*arguments, **options):
    return [(now, one.lines[0]) for now, one in run(*arguments, **options)[1] if isinstance(one, actions.Say)]


def sweep(total, every=1):
    """Two tasks finish each second."""
    tasks = {"fit": TaskTotals(2 * every, 0, 8 * every, finished=8 * every)}
    return lambda now: interval(every, clients=1, tasks=tasks, left={"fit": total - 2 * now})


def test_the_first_line_comes_within_a_minute():
    (now, line), _ = lines(80, sweep(1000), limit=3600)
    expected = (
        "62 tasks done, 0 failed, 938 left; 2.0 tasks a second, about 0:07:49 to go; the time limit is in 0:59:29"
    )
    assert (now, line) == (31, f"progress: {expected}")


def test_a_day_adds_few_lines_and_few_intervals():
    state, done = run(86400, sweep(10**6, every=20), every=20)
    times = [now for now, action in done if isinstance(action, actions.Say)]
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert 30 < len(times) < 90 and gaps == sorted(gaps)
    assert len(state.journal.stored) <= MOST_INTERVALS and state.journal.total.tasks["fit"].done == 2 * 86400
    assert sum(one.tasks["fit"].done for one in state.journal.stored) == 2 * 86400


def test_the_journal_is_stored_every_few_seconds():
    times = [now for now, action in run(60, sweep(1000))[1] if isinstance(action, actions.StoreJournal)]
    assert max(later - earlier for earlier, later in itertools.pairwise([0, *times, 60])) <= 5


@pytest.mark.parametrize(("limit", "warnings"), [(400, 1), (520, 0)])
def test_work_that_will_not_fit_is_said_once(limit, warnings):
    assert sum("will not fit" in line for _, line in lines(350, sweep(1000), limit=limit)) == warnings


def test_tasks_that_finish_in_waves_are_not_taken_to_be_too_slow():
    def waves(now):
        done = 512 * (now % 330 == 0)
        tasks = {"fit": TaskTotals(done, 0, 512, finished=330 * done)}
        return interval(1, clients=1, tasks=tasks, left={"fit": 2048 - 512 * (now // 330)})

    said = [(now, line) for now, line in lines(1300, waves, limit=1400) if "to go" in line or "fit" in line]
    assert len(said) > 5 and all(f"about {text.duration(1320 - now)} to go" in line for now, line in said), said


def test_short_tasks_that_are_left_do_not_count_as_long_ones():
    tasks = {"fit": TaskTotals(1, 0, 8, finished=8), "load": TaskTotals(1, 0, 0.001, finished=0.001)}
    said = lines(40, lambda now: interval(1, clients=1, tasks=tasks, left={"fit": 50, "load": 10_000}), limit=200)
    assert len(said) == 1 and "about 52 s to go" in said[0][1]


def test_each_new_exception_is_said_at_once_and_up_to_a_limit():
    def failing(now):
        return interval(1, errors={str(now // 2): Error("fit", f"fit-{now}", "ValueError: no", "node01", 1)})

    said = lines(29, failing)
    assert said[:2] == [(now, f"task fit-{now} failed on node01: ValueError: no") for now in (1, 2)] and len(said) == 10


@pytest.mark.parametrize(("clients", "warned_at"), [(0, [60]), (1, [])])
def test_a_command_that_never_connects(clients, warned_at):
    said = lines(300, lambda _: interval(1, busy=0, clients=clients))
    assert [now for now, line in said if "client = Client()" in line] == warned_at == [now for now, _ in said]
