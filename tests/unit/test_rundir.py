import json
import os
import shutil
import socket
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from daskslurm import codec
from daskslurm.auth import key
from daskslurm.cli import status
from daskslurm.errors import DaskSlurmError
from daskslurm.jobs import lookup
from daskslurm.rundir import paths, records, scheduler_file
from daskslurm.rundir.paths import JobDirectory
from daskslurm.settings.resolve import resolve
from daskslurm.slurm.queue import Entry

STORED = Path(__file__).parent / "format-1"


def test_what_format_1_stored_opens_whole(home):
    """These files never change. A new format adds a directory beside them."""
    shutil.copytree(STORED / "state", home, dirs_exist_ok=True)
    (job,) = JobDirectory.all("lab")
    run = job.announced("0.0")
    kinds = [records.Request, records.Contact, records.Progress, records.Ready, records.Outcome]
    for directory, kind in [(job, records.Submission), *((run, kind) for kind in kinds)]:
        stored = json.loads((directory.path / f"{kind.__name__.lower()}.json").read_text())
        assert stored.pop("format") == 1 and stored.items() <= codec.plain(directory.read(kind)).items()
    key.key_path(home).chmod(0o600)
    key.key_path(home).parent.chmod(0o700)
    assert key.read_key(home) == bytes(32)
    assert resolve({"config": STORED / "config.yaml"}, {}).partition == "gpu"


def test_a_local_cluster_is_live_from_its_first_record_until_its_launcher_is_gone(home):
    for pid, state in ((os.getpid(), lookup.STARTING), (2**30, lookup.KILLED)):
        job = JobDirectory.of(paths.LOCAL, f"local-{socket.gethostname()}-{pid}")
        job.create()
        assert lookup.find(job.id).state == state
        job.new_run().write(records.Request(job.id, (), {}))
        assert lookup.find(job.id).state == state


def test_a_newer_format_is_refused(home):
    run = JobDirectory.of("lab", "1").new_run()
    (run.path / "outcome.json").write_text('{"format": 2}')
    with pytest.raises(DaskSlurmError, match="newer daskslurm"):
        run.read(records.Outcome)


def test_another_accounts_record_is_refused(home, monkeypatch):
    run = JobDirectory.of("lab", "1").new_run()
    run.write(records.Request("1", (), {}))
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(DaskSlurmError, match="another account's"):
        run.read(records.Request)


def test_only_our_own_old_files_of_ended_jobs_are_pruned(home):
    jobs = {name: JobDirectory.of("lab", name) for name in "1234"}
    for name, job in jobs.items():
        run = job.new_run()
        run.write(records.Request(name, (), {}))
        if name == "4":
            (job.path / "notes.txt").touch()
        for path in (job.path, run.path) if name != "3" else ():
            os.utime(path, (0, time.time() - (paths.KEEP_DAYS + 1) * 86400))
    paths.prune(list(jobs.values()), live={"2"})
    left = {str(path.relative_to(home / "lab")) for path in home.glob("lab/*/*")}
    assert left == {"2/run-1", "3/run-1", "4/notes.txt"} and not jobs["1"].path.exists()


@pytest.mark.parametrize("content", ["my results", '{"address": "12 Main St"}', "live"])
def test_only_a_dead_schedulers_file_is_cleared(tmp_path, content):
    with socket.create_server(("127.0.0.1", 0)) as server:
        if content == "live":
            content = json.dumps({"type": "Scheduler", "address": f"tcp://127.0.0.1:{server.getsockname()[1]}"})
        (path := tmp_path / "s.json").write_text(content)
        with pytest.raises(DaskSlurmError):
            scheduler_file.clear(path)
    assert path.read_text() == content


def test_of_two_clusters_that_race_the_loser_neither_replaces_nor_removes(tmp_path):
    first, second = (records.Ready("tcp://a:1", name, str(tmp_path / "s.json"), "a", 1, "", "", 0) for name in "12")
    scheduler_file.publish(first)
    with pytest.raises(DaskSlurmError, match="another cluster"):
        scheduler_file.publish(second)
    scheduler_file.withdraw(second)
    assert json.loads((tmp_path / "s.json").read_text())["id"] == "1"


BAD_RECORDS = [
    "",
    "[]",
    '{"format": 2}',
    '{"format": 1}',
    '{"format": Infinity}',
    "[" * 100_000,
    '{"format": 1, "job": 7, "nodes": 3, "settings": [], "status": "0", "reason": null, "phase": [], "created": "x"}',
]


@pytest.mark.parametrize("name", ["request", "outcome", "progress", "../submission"])
@pytest.mark.parametrize("content", BAD_RECORDS, ids=range(len(BAD_RECORDS)))
@pytest.mark.any_dask
def test_one_bad_record_blocks_nothing_and_is_pruned_in_time(home, name, content):
    runs = [JobDirectory.of(paths.LOCAL, f"local-{socket.gethostname()}-{2**30 + one}").new_run() for one in (0, 1)]
    for run in runs:
        run.write(records.Request(run.job.id, (), {}))
        run.write(records.Outcome(0, "done"))
    (runs[0].path / f"{name}.json").write_text(content)
    shown = {one["job"]: one for one in json.loads(CliRunner().invoke(status.command, ["--json"]).output)}
    assert shown[runs[1].job.id]["state"] == "ended" and f"{Path(name).name}.json" in shown[runs[0].job.id]["detail"]
    for path in (runs[0].path, runs[0].job.path):
        os.utime(path, (0, 0))
    assert [one.job for one in lookup.everything()] == [runs[1].job] and not runs[0].job.path.exists()


@pytest.mark.parametrize("name", ["request", "outcome"])
def test_a_bad_record_of_an_earlier_job_with_the_same_id_is_passed_over(home, name):
    run = JobDirectory.of("lab", "1").new_run()
    run.write(records.Request("1", (), {}))
    (run.path / f"{name}.json").write_text("damaged")
    os.utime(run.path, (0, 0))
    assert lookup.status_of(run.job, Entry("1", "RUNNING", 1, time.time(), None, "")).state == lookup.STARTING


def test_the_stored_names_and_values_never_change():
    kinds = [records.Request, records.Contact, records.Progress, records.Ready, records.Outcome, records.Submission]
    assert {kind.FILE for kind in kinds} == {path.name for path in STORED.glob("state/**/[!s]*.json")} | {
        "submission.json"
    }
    assert list(records.Purpose) == ["up", "survey", "bandwidth"]
    assert list(records.Phase) == [
        *("starting agents", "checking nodes", "testing the network", "starting the scheduler"),
        *("starting workers", "proving connections", "running", "stopping"),
    ]


def test_a_starting_jobs_newer_record_blocks_no_listing(home):
    run = JobDirectory.of(paths.LOCAL, f"local-{socket.gethostname()}-{os.getpid()}").new_run()
    run.write(records.Request(run.job.id, (), {}))
    (run.path / "progress.json").write_text('{"format": 2}')
    (shown,) = json.loads(CliRunner().invoke(status.command, ["--json"]).output)
    assert shown["state"] == "starting" and "newer daskslurm" in shown["detail"]
