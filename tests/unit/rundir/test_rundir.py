import errno
import itertools
import json
import os
import shutil
import socket
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
from click.testing import CliRunner

from daskslurm import codec
from daskslurm.auth import key
from daskslurm.cli import status
from daskslurm.errors import DaskSlurmError
from daskslurm.jobs import lookup, naming
from daskslurm.jobs.status import State, status_of
from daskslurm.rundir import names, paths, records, scheduler_file
from daskslurm.rundir.paths import JobDirectory
from daskslurm.settings.resolve import resolve
from daskslurm.slurm.job import SlurmJob

STORED = Path(__file__).parent / "format-1"


def test_what_format_1_stored_opens_whole(home):
    """These files never change. A new format adds a directory beside them."""
    shutil.copytree(STORED / "state", home, dirs_exist_ok=True)
    (job,) = JobDirectory.all("lab")
    run = job.run_of_step("0.0")
    kinds = [records.Request, records.Contact, records.Progress, records.Ready, records.Outcome]
    for directory, kind in [(job, records.Submission), *((run, kind) for kind in kinds)]:
        stored = json.loads((directory.path / f"{kind.__name__.lower()}.json").read_text())
        assert stored.pop("format") == 1 and stored.items() <= codec.plain(directory.read(kind)).items()
    key.key_path(home).chmod(0o600)
    key.key_path(home).parent.chmod(0o700)
    assert key.read_key(home) == bytes(32)
    assert resolve({"config": STORED / "config.yaml"}, {}).partition == "gpu"


def test_a_local_cluster_is_live_from_its_first_record_until_its_launcher_is_gone(home):
    for pid, state in ((os.getpid(), State.STARTING), (2**30, State.KILLED)):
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


@pytest.fixture
def slurm_runs(monkeypatch):
    """The ids of the jobs that are in the queue of the Slurm cluster `lab`."""
    ids = set()
    monkeypatch.setattr(lookup.commands, "available", lambda _: True)
    monkeypatch.setattr(lookup.clusters, "local", lambda: "lab")
    monkeypatch.setattr(lookup.clusters, "current", lambda: "lab")
    monkeypatch.setattr(lookup.queue, "mine", lambda *_, **__: {one: SlurmJob(one, "RUNNING", start=0) for one in ids})
    return ids


def test_another_accounts_record_is_refused(home, monkeypatch):
    run = JobDirectory.of("lab", "1").new_run()
    run.write(records.Request("1", (), {}))
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(DaskSlurmError, match="another account's"):
        run.read(records.Request)


def test_only_our_own_old_files_of_ended_jobs_are_pruned(home, slurm_runs):
    slurm_runs.add("2")
    jobs = {name: JobDirectory.of("lab", name) for name in "1234"}
    for name, job in jobs.items():
        run = job.new_run()
        run.write(records.Request(name, (), {}))
        if name == "4":
            (job.path / "notes.txt").touch()
        for path in (job.path, run.path) if name != "3" else ():
            os.utime(path, (0, time.time() - (paths.KEEP_DAYS + 1) * 86400))
    lookup.prune()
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
    lookup.prune()
    assert [one.job for one in lookup.known_clusters()] == [runs[1].job] and not runs[0].job.path.exists()


@pytest.mark.parametrize("name", ["request", "outcome"])
def test_a_bad_record_of_an_earlier_job_with_the_same_id_is_passed_over(home, name):
    run = JobDirectory.of("lab", "1").new_run()
    run.write(records.Request("1", (), {}))
    (run.path / f"{name}.json").write_text("damaged")
    os.utime(run.path, (0, 0))
    assert status_of(run.job, SlurmJob("1", "RUNNING", start=time.time())).state == State.STARTING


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


def test_finding_and_listing_do_not_grow_with_the_history(home, slurm_runs, monkeypatch):
    def add_history(numbers):
        for number in numbers:
            for job in (JobDirectory.of("lab", str(number)), JobDirectory.of(paths.LOCAL, f"local-other-{number}")):
                run = job.new_run()
                run.write(records.Request(job.id, (), {"scheduler": "here"}))
                run.write(records.Outcome(0, "done"))
            job.mark_end(True)

    def operations():
        calls = []
        with monkeypatch.context() as patch:
            for name in ("stat", "listdir", "open"):
                real = getattr(os, name)
                patch.setattr(os, name, lambda *words, real=real, **more: calls.append(0) or real(*words, **more))
            assert lookup.find(None).job.id == lookup.find("1").job.id == "1"
            lookup.prune()
            assert len(CliRunner().invoke(status.command).output.splitlines()) == 1 + 1 + 5
        return len(calls)

    slurm_runs.add("1")
    JobDirectory.of("lab", "1").new_run().write(records.Request("1", (), {}))
    add_history(range(2, 30))
    few = operations()
    add_history(range(30, 200))
    assert operations() < 1.1 * few


@pytest.mark.parametrize("name", ["ready", "request", "outcome", "../submission"])
def test_a_job_with_a_damaged_record_still_counts(home, slurm_runs, name):
    slurm_runs |= {"1", "2"}
    runs = [JobDirectory.of("lab", job).new_run() for job in ("1", "2")]
    for run in runs:
        run.write(records.Request(run.job.id, (), {}, created=time.time()))
    (runs[0].path / f"{name}.json").write_text("")
    with pytest.raises(DaskSlurmError, match=r"2 live clusters: (1, 2|2, 1)"):
        lookup.find(None)
    slurm_runs.remove("2")
    assert lookup.find(None).job.id == "1"


def test_a_record_that_is_a_pipe_is_damaged_and_holds_nothing_up(home):
    run = JobDirectory.of("lab", "1").new_run()
    os.mkfifo(run.path / "ready.json")
    with pytest.raises(DaskSlurmError, match="is damaged"):
        run.read(records.Ready)


def test_a_host_whose_name_holds_this_ones_is_another(home):
    run = JobDirectory.of(paths.LOCAL, f"local-{socket.gethostname()}2-{2**30}").new_run()
    run.write(records.Request(run.job.id, (), {}))
    for path in (run.path, run.job.path):
        os.utime(path, (0, 0))
    lookup.prune()
    assert run.path.exists()


@pytest.mark.parametrize("call", ["open", "listdir"])
@pytest.mark.parametrize("place", ["_names/ocean", "lab/1"])
@pytest.mark.parametrize("times", [3, 10**6])
def test_a_stale_file_handle_never_frees_a_name(home, slurm_runs, monkeypatch, call, place, times):
    def stale(path, *arguments, **keywords):
        if place in str(path) and next(count) < times:
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(path, *arguments, **keywords)

    slurm_runs.add("1")
    JobDirectory.of("lab", "1").new_run().write(records.Request("1", (), {"name": "ocean"}, created=time.time()))
    names.take("ocean", 5, records.Claim("lab", "1"))
    real, count = getattr(os, call), itertools.count()
    monkeypatch.setattr(os, call, stale)
    monkeypatch.setattr(time, "sleep", lambda _: None)
    with nullcontext() if times == 3 else pytest.raises(DaskSlurmError, match="Stale file handle"):
        assert naming.obtain("ocean", lambda: pytest.fail("a second cluster was started")).job.id == "1"


def test_a_claim_is_ours_if_nfs_makes_its_link_and_then_says_that_it_exists(home, monkeypatch):
    def link_twice(*paths):
        link(*paths)
        link(*paths)

    link = os.link
    monkeypatch.setattr(os, "link", link_twice)
    assert names.take("ocean", 1, records.Claim(pid=1)) and not names.take("ocean", 1, records.Claim(pid=2))


@pytest.mark.parametrize(
    ("slurm_states", "shown"),
    [
        ("PENDING REQUEUED REQUEUE_HOLD REQUEUE_FED RESV_DEL_HOLD SPECIAL_EXIT EXPEDITING", "pending"),
        ("RUNNING CONFIGURING SIGNALING RESIZING", "starting"),
        ("SUSPENDED STOPPED", "suspended"),
        ("COMPLETING STAGE_OUT REVOKED COMPLETED CANCELLED FAILED TIMEOUT NODE_FAIL PREEMPTED", "killed"),
        ("BOOT_FAIL DEADLINE OUT_OF_MEMORY", "killed"),
    ],
)
def test_each_of_slurms_states_for_a_job_with_no_run(home, slurm_states, shown):
    job = JobDirectory.of("lab", "1")
    assert {status_of(job, SlurmJob("1", state)).state for state in slurm_states.split()} == {shown}
