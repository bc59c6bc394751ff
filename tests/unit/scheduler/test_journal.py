from types import SimpleNamespace

import pytest

from daskslurm.rundir import journal
from daskslurm.scheduler import journal as recording


class Made(SimpleNamespace):
    __hash__ = object.__hash__


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(recording.uptime, "now", lambda: clock.now)
    return clock


def recorder_with_one_worker():
    worker = Made(extra={"node": "node01@7"}, metrics={}, executing={}, processing=(), actors=(), status=None)
    worker.nthreads, worker.memory_limit = 4, 0
    scheduler = Made(workers={"at": worker}, aliases={"w": "at"}, task_groups={}, queued=(), unrunnable=())
    return recording.Recorder(scheduler), worker


def test_exceptions_are_told_apart_by_class_errno_and_words():
    recorder, worker = recorder_with_one_worker()
    raised = ["FileNotFoundError(2, 'No such file')", "OSError(28, 'No space')", "OSError(5, 'I/O error')", "S3Error()"]
    for exception in [*raised, "ValueError: singular", "ValueError: row 1 of 'a'", "ValueError: row 22 of 'b'"]:
        recorder.task_failed(Made(prefix=Made(name="load"), key="load-1"), worker, exception)
    errors = recorder.sample().errors.values()
    assert [error.count for error in errors] == [1, 1, 1, 1, 1, 2] and {error.node for error in errors} == {"node01"}


def test_a_late_report_of_cpu_use_is_credited_to_the_time_that_it_covers(clock):
    (recorder, _), samples = recorder_with_one_worker(), []
    recorder.cpu_reported("w", used=0, queued=0, seconds=1)
    for clock.now in (20, 40, 60):
        samples.append(recorder.sample())
        recorder.cpu_reported("w", used=4, queued=0, seconds=20)
    total = journal.merge(samples)
    assert total.of_nodes("working") == total.of_nodes("threads") == 240
