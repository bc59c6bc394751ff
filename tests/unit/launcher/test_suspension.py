import pytest

from daskslurm.launcher import suspension
from daskslurm.process import uptime


@pytest.mark.parametrize(
    ("answers", "questions"),
    [([False], 1), ([True] * 9 + [None, None, False], 12), ([None] * 9, 4), ([None, None, True] + [None] * 9, 7)],
)
def test_patience_with_a_silent_controller_counts_from_its_last_answer(monkeypatch, answers, questions):
    asked = []
    monkeypatch.setattr(suspension, "_was_suspended", lambda *_: asked.append(1) or answers[len(asked) - 1])
    monkeypatch.setattr(suspension, "uptime", type("Clock", (), {"now": lambda: len(asked) * 100}))
    uptime.run(suspension.wait_for_resume("1", 0, lambda: True))
    assert len(asked) == questions
