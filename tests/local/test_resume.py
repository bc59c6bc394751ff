"""`resume` on a stock Dask cluster. These need neither root nor Slurm."""

import os
import random
import runpy
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from distributed import Client, LocalCluster, wait

from daskslurm import DaskSlurmError, resume
from daskslurm.resume import items, step
from tests.lab.hosts import wait_until
from tests.lab.user import PROJECT

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 2, "threads_per_worker": 2}
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture
def calls(tmp_path):
    """A function that notes its number, and fails, ends the job or waits if the test has asked for that."""

    def note(number):
        if (tmp_path / f"raise-{number}").exists():
            raise ValueError("singular matrix")
        if (tmp_path / f"kill-{number}").exists():
            os._exit(1)
        if (tmp_path / f"end-{number}").exists():
            (tmp_path / "ending").touch()
        time.sleep(0.3 * (tmp_path / "slow").exists())
        with open(tmp_path / "ran", "a") as file:
            file.write(f"{number}\n")
        return number

    def taken():
        numbers = sorted(map(int, (tmp_path / "ran").read_text().split()))
        (tmp_path / "ran").write_text("")
        return numbers

    (tmp_path / "ran").touch()
    return note, taken


@pytest.fixture
def may_end(tmp_path, monkeypatch):
    monkeypatch.setenv("DASKSLURM_ENDING", str(tmp_path / "ending"))
    monkeypatch.setattr(step, "_stored_by_this_process", 0)
    monkeypatch.setattr(items, "_LEAST_IN_FLIGHT", 8)  # These workers are in no job, and so start all that they get.
    monkeypatch.setattr(items, "_BATCH", 4)
    yield
    step._is_ending_at.cache_clear()


def test_a_longer_or_reordered_list_reuses_what_is_there(client, calls, tmp_path, capsys):
    note, taken = calls
    assert resume.map(note, [3, 1, 3], store=tmp_path / "s") == [3, 1, 3] and taken() == [1, 3]
    assert resume.map(note, iter(np.arange(5)), store=tmp_path / "s") == [0, 1, 2, 3, 4] and taken() == [0, 2, 4]
    assert "2 of 5 items are done" in capsys.readouterr().err
    assert resume.map(note, [], store=tmp_path / "s") == []


def test_items_that_raise_or_kill_their_workers_do_not_stop_the_others(client, calls, tmp_path):
    note, taken = calls
    faults = [tmp_path / name for name in ("raise-3", "raise-7", "kill-11")]
    for path in faults:
        path.touch()
    with pytest.raises(
        DaskSlurmError, match=r"(?s)17 of 20 items are done, 3 failed.*note\([37],\).*in note.*singular"
    ):
        resume.map(note, range(20), store=tmp_path / "s")
    for path in faults:
        path.unlink()
    taken()
    assert resume.map(note, range(20), store=tmp_path / "s") == list(range(20)) and taken() == [3, 7, 11]


def test_a_change_is_refused_unless_it_is_allowed(client, tmp_path):
    def run(rate, count, **options):
        return resume.map(lambda x: rate * x, range(count), store=tmp_path / "s", **options)

    assert run(2, 3) == [0, 2, 4]
    with pytest.raises(DaskSlurmError, match=r"changed: rate; use another store.*allow_changes=True"):
        run(3, 4)
    assert run(3, 4, allow_changes=True) == [0, 2, 4, 9] == run(3, 4)


def test_many_results_make_few_files_and_show_progress_on_a_terminal(client, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert resume.map(abs, range(3000), store=tmp_path / "s") == list(range(3000))
    assert len(list((tmp_path / "s").iterdir())) == 3
    assert capsys.readouterr().err.rpartition("\r")[2].endswith("3,000 of 3,000 items are done\x1b[K\n")


def test_large_results_go_to_few_files_and_one_that_is_damaged_is_done_again(client, calls, tmp_path):
    note, taken = calls

    def large(number):
        return np.full(50_000, note(number))

    resume.map(large, range(30), store=tmp_path / "s")
    (file,) = (tmp_path / "s").glob("large-*")
    assert sum(one.stat().st_size for one in (tmp_path / "s").iterdir() if one != file) < 10_000 and len(taken()) == 30
    os.truncate(file, file.stat().st_size - 1)
    assert [one[-1] for one in resume.map(large, range(30), store=tmp_path / "s")] == list(range(30))
    assert len(taken()) == 1


@pytest.mark.parametrize("size", [1, 10**6])
def test_a_full_disk_ends_the_step_and_loses_nothing(client, tmp_path, size, monkeypatch):
    assert resume.map(bytes, [0], store=tmp_path / "s") == [b""]
    with monkeypatch.context() as patch, pytest.raises(DaskSlurmError, match=r"cannot write.*No space left"):
        patch.setattr("daskslurm.resume.store.write_all", lambda _, data: Path("/dev/full").write_bytes(data))
        (full := tmp_path / f"s/large-{os.uname().nodename}.bin").symlink_to("/dev/full")
        resume.map(bytes, [0, size], store=tmp_path / "s")
    full.unlink()
    assert resume.map(bytes, [0, size], store=tmp_path / "s") == [b"", bytes(size)]


@pytest.mark.parametrize("kind", ["map", "to_zarr"])
def test_near_the_limit(client, calls, tmp_path, may_end, kind):
    note, taken = calls
    array = da.arange(100, chunks=1).map_blocks(lambda block: block * 0 + note(block[0]), meta=np.array([0]))

    def run():
        step._is_ending_at.cache_clear()
        if kind == "map":
            return resume.map(note, range(100), store=tmp_path / "s")
        resume.to_zarr(array, tmp_path / "s")
        return da.from_zarr(tmp_path / "s").compute().tolist()

    for name in ("slow", *(f"end-{number}" for number in range(100))):
        (tmp_path / name).touch()
    with pytest.raises(resume.Unfinished, match="left for the next run") as raised:
        run()
    # A task may have started just as it was withdrawn, and nothing waits for that one.
    wait_until(lambda: not any(client.run(lambda dask_worker: len(dask_worker.active_keys)).values()), "idle workers")
    first = taken()
    assert raised.value.code == 99 and 0 < raised.value.done < 50 and (kind == "map" or not (tmp_path / "s").exists())
    step._stored_by_this_process = 0
    with pytest.raises(DaskSlurmError, match="this run has stored nothing"):
        run()
    for path in (tmp_path / "slow", tmp_path / "ending", *tmp_path.glob("end-*")):
        path.unlink()
    assert run() == list(range(100)) and len(taken()) <= raised.value.left <= 100 - len(first) + 12


@pytest.mark.parametrize("source", ["store", "persisted", "two persisted", "shared task"])
def test_no_chunk_starts_near_the_limit_because_its_input_is_in_memory(client, calls, tmp_path, may_end, source):
    note, taken = calls
    numbers = da.arange(100, chunks=1)
    if source == "store":
        numbers.to_zarr(tmp_path / "input")
        numbers = da.from_zarr(tmp_path / "input")
    elif source == "persisted":
        wait(numbers := numbers.persist())
    elif source == "two persisted":
        wait(parts := client.persist([numbers[:50], numbers[50:], numbers[:50] * 0, numbers[50:] * 0]))
        numbers = da.concatenate(parts[:2]) + da.concatenate(parts[2:])
    else:
        numbers = da.arange(100, chunks=100).rechunk(1)
    for name in ("slow", *(f"end-{number}" for number in range(100))):
        (tmp_path / name).touch()
    step._is_ending_at.cache_clear()
    with pytest.raises(resume.Unfinished) as raised:
        resume.to_zarr(numbers.map_blocks(lambda block: block * 0 + note(block[0]), meta=np.array([0])), tmp_path / "s")
    wait_until(lambda: not any(client.run(lambda dask_worker: len(dask_worker.active_keys)).values()), "idle workers")
    assert 0 < raised.value.done <= len(taken()) < 50


def weather():
    values = da.random.default_rng(0).random((7, 5), chunks=(2, 3))
    coordinates = {"time": pd.date_range("2020-01-01", periods=7), "area": (("time", "x"), values * 2)}
    variables = {"t": (("time", "x"), values.round(2), {"units": "K"}), "empty": (("time", "x"), values * np.nan)}
    return xr.Dataset(variables | {"mean": values.mean(), "name": "a"}, coordinates, {"title": "weather"})


PACKED = {"t": {"dtype": "int16", "scale_factor": 0.01, "_FillValue": -1}}


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (weather, {"encoding": PACKED}),
        (weather, {"zarr_format": 2, "group": "a/b", "consolidated": False}),
        (lambda: weather().compute(), {}),
        (lambda: weather().t, {"encoding": {"t": {"chunks": (1, 3)}}}),
        (lambda: weather().t.rename(None), {}),
        (lambda: weather().t.data, {}),
        (lambda: weather().t.data, {"component": "a/b"}),
    ],
)
def test_to_zarr_writes_what_the_objects_own_method_does(client, tmp_path, make, options):
    def files(path):
        return {one.relative_to(path): one.read_bytes() for one in path.rglob("[!.]*") if one.is_file()} | {
            one.relative_to(path): one.read_bytes() for one in path.rglob(".z*")
        }

    make().to_zarr(tmp_path / "plain", **options)
    for _ in range(2):
        resume.to_zarr(make(), tmp_path / "ours", **options)
    assert files(tmp_path / "ours") == files(tmp_path / "plain") != {} and not (tmp_path / "ours.partial").exists()
    with pytest.raises(DaskSlurmError, match="has not written"):
        resume.to_zarr(make(), tmp_path / "plain", **options)


def test_to_zarr_computes_only_missing_chunks_and_never_mixes_two_arrays(client, calls, tmp_path):
    note, taken = calls

    def write(offset=1, chunks=2, **options):
        source = da.arange(12, chunks=chunks).map_blocks(lambda one: one + 0 * note(one[0]), meta=np.array([0]))
        resume.to_zarr(source + offset, tmp_path / "z", **options)

    (tmp_path / "raise-4").touch()
    with pytest.raises(DaskSlurmError, match=r"(?s)5 of 6 chunks are done, 1 failed.*chunk \(2,\).*singular"):
        write()
    with pytest.raises(DaskSlurmError, match="changed: the graph of the array"):
        write(offset=2)
    with pytest.raises(DaskSlurmError, match="cannot combine"):
        write(chunks=3, allow_changes=True)
    (tmp_path / "raise-4").unlink()
    (tmp_path / "z.partial/data/c/5").write_bytes(b"")  # A node died before it had written this.
    assert taken() == [0, 2, 6, 8, 10] and not (tmp_path / "z").exists()
    write()
    assert taken() == [4, 10] and da.from_zarr(tmp_path / "z").compute().tolist() == list(range(1, 13))
    with pytest.raises(DaskSlurmError, match="another computation"):
        write(offset=2)
    with pytest.raises(DaskSlurmError, match="cannot combine"):
        write(chunks=3, allow_changes=True)


def test_a_step_that_reads_a_store_is_refused_once_that_was_written_anew(client, tmp_path):
    resume.to_zarr(da.ones(4), tmp_path / "first")
    (doubled := da.from_zarr(tmp_path / "first") * 2).compute(scheduler="sync")
    resume.to_zarr(doubled, tmp_path / "second")
    resume.to_zarr(da.from_zarr(tmp_path / "first") * 2, tmp_path / "second")
    shutil.rmtree(tmp_path / "first")
    resume.to_zarr(da.ones(4) * 5, tmp_path / "first")
    with pytest.raises(DaskSlurmError, match="another computation"):
        resume.to_zarr(da.from_zarr(tmp_path / "first") * 2, tmp_path / "second")


def test_chunks_that_would_share_a_file_are_refused(client, tmp_path):
    with pytest.raises(DaskSlurmError, match="rechunk"):
        resume.to_zarr(da.arange(12, chunks=3), tmp_path / "z", chunks=(4,))


def test_results_are_instances_of_the_scripts_own_classes(client, tmp_path):
    source = f"""
import collections, dataclasses, distributed
from daskslurm import resume
@dataclasses.dataclass
class Fit:
    value: int
distributed.Client({client.scheduler.address!r})
Row = collections.namedtuple("row", "value")
assert resume.map(lambda x: (Fit(x), Row(x)), [1], store="s") == [(Fit(1), (1,))]
"""
    for done in (0, 1):
        ran = subprocess.run([sys.executable, "-c", source], cwd=tmp_path, capture_output=True, text=True, timeout=60)
        assert ran.returncode == 0 and f"{done} of 1 items" in ran.stderr, ran.stderr


def test_killed_at_random_points_until_the_work_is_done(tmp_path, monkeypatch, pytestconfig):
    script, chance, kills = PROJECT / "tests/jobs/resumed.py", random.Random(1), 0
    (ran := tmp_path / "ran").touch()
    most_kills = 40 if pytestconfig.getoption("long") else 4
    while True:
        tasks = len(ran.read_text().split()) + chance.randrange(*((0, 40) if most_kills > 4 else (30, 55)))
        process = subprocess.Popen([sys.executable, script], cwd=tmp_path, stdout=subprocess.PIPE, text=True)
        if kills < most_kills:
            wait_until(lambda: process.poll() is not None or len(ran.read_text().split()) >= tasks, "tasks", 120)  # noqa: B023
            time.sleep(chance.random() / 10)
            process.kill()
        printed = process.communicate(timeout=120)[0]
        if process.returncode != -signal.SIGKILL:
            break
        kills += 1
    assert process.returncode == 0 and kills >= 3
    assert len(ran.read_text().split()) <= 180 + kills * 60  # That is three seconds of tasks for each.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(time, "sleep", lambda _: None)
    job = runpy.run_path(str(script))
    assert float(printed) == sum(job["simulate"](seed).sum() for seed in range(job["ITEMS"]))
    stored = xr.open_zarr(tmp_path / "result.zarr", chunks=None)
    xr.testing.assert_equal(stored, job["dataset"]().compute(scheduler="sync"))
