"""Following a batch job's log."""

from daskslurm.cli.job_log import JobLog


def test_a_controller_that_does_not_answer_is_asked_sparingly(tmp_path, monkeypatch, capsys):
    (tmp_path / "scontrol").write_text(f"#!/bin/sh\necho asked >> {tmp_path}/questions; exit 1")
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    log = JobLog("7", appends=False)
    for _ in range(200):
        log.copy()
    log.finish()
    assert 2 <= (tmp_path / "questions").read_text().count("asked") < 20
    assert "Slurm does not say where it is" in capsys.readouterr().err
