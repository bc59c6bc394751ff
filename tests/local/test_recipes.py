"""The manual's recipes, each run on one shared cluster and checked against a result computed without Dask."""

import gzip
import json
import os
import subprocess
import sys

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from packaging.version import Version

import daskslurm
from tests.lab.hosts import wait_until
from tests.lab.user import PROJECT
from tests.local.program import PROGRAM, run

EXAMPLES = PROJECT / "examples"
# XGBoost trains across workers only if there are two.
WORKERS = min(2, len(os.sched_getaffinity(0)))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    subprocess.run([sys.executable, EXAMPLES / "sample_data.py", directory], check=True, timeout=60)
    return directory


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Keep a cluster up for the whole module, away from the user's config and from any job."""
    home = tmp_path_factory.mktemp("home")
    up = [PROGRAM, "up", "--local", "--device=cpu", f"--workers-per-node={WORKERS}", "--threads-per-worker=1"]
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("DASK", "SLURM"))]:
            patch.delenv(name)
        patch.setenv("HOME", str(home))
        patch.setenv("DASKSLURM_HOME", str(home / "state"))
        with subprocess.Popen(up, cwd=home) as serving:
            try:
                wait_until(lambda: json.loads(run("status", "--json").stdout), "the cluster to be listed")
                yield
                run("down")
                assert serving.wait(60) == 0
            finally:
                serving.terminate()


@pytest.fixture
def recipe(cluster):
    """Return a function that runs an example, and checks that its tasks went to the cluster."""

    def tasks_so_far():
        with daskslurm.connect() as client:
            return client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)

    def run_example(name, *arguments, status=0):
        before = tasks_so_far()
        done = run("run", "--", sys.executable, EXAMPLES / name, *arguments, status=status)
        assert tasks_so_far() > before
        return done

    return run_example


def test_the_first_job(recipe):
    assert recipe("first_job.py").stdout == "pi is about 3.14\n"


def test_xarray_on_netcdf(recipe, data, tmp_path):
    recipe("netcdf_anomaly.py", data / "weather", tmp_path / "anomaly.zarr")
    days = xr.concat([xr.load_dataset(path).temperature for path in sorted(data.glob("weather/*.nc"))], "time")
    expected = days.groupby("time.month") - days.groupby("time.month").mean()
    written = xr.load_dataset(tmp_path / "anomaly.zarr", engine="zarr", consolidated=False)
    np.testing.assert_allclose(written.anomaly, expected, atol=1e-9)


def test_a_parameter_sweep(recipe, tmp_path):
    assert recipe("parameter_sweep.py", tmp_path / "sweep.csv").stdout == "60 cases are done\n"
    sizes = pd.read_csv(tmp_path / "sweep.csv").groupby("rate")["size"]
    assert sizes.count().tolist() == [20, 20, 20]
    assert sizes.mean().tolist() == pytest.approx([1000 * rate**50 for rate in (0.98, 1.0, 1.02)], rel=0.15)


def test_a_parquet_pipeline(recipe, data, tmp_path):
    recipe("parquet_pipeline.py", data / "trips", tmp_path / "totals")
    trips = pd.read_parquet(data / "trips").query("distance > 0")
    expected = trips.groupby([trips.start.dt.floor("D").rename("day"), "zone"])[["distance", "fare"]].sum()
    written = pd.read_parquet(tmp_path / "totals").set_index(["day", "zone"]).sort_index()
    pd.testing.assert_frame_equal(written, expected)


@pytest.mark.skipif(Version(dask.__version__) < Version("2025.5"), reason="XGBoost fails on any cluster of Dask 2025.4")
def test_xgboost(recipe, data, tmp_path):
    import xgboost

    recipe("train_xgboost.py", data / "trips", tmp_path / "model.json")
    trips = pd.read_parquet(data / "trips")
    predicted = xgboost.Booster(model_file=tmp_path / "model.json").inplace_predict(trips[["distance", "minutes"]])
    assert (predicted - trips.fare).abs().mean() < 1.2  # the fares' own noise accounts for 0.8


def test_joblib(recipe):
    assert recipe("joblib_search.py").stdout == "best: {'C': 10, 'gamma': 0.001}, accuracy 0.98\n"


def test_a_task_that_calls_a_program(recipe, data, tmp_path):
    assert recipe("call_program.py", data / "weather", tmp_path).stdout == "compressed 3 files\n"
    for source in data.glob("weather/*.nc"):
        assert gzip.decompress((tmp_path / f"{source.name}.gz").read_bytes()) == source.read_bytes()


def test_a_program_that_fails_shows_its_message(recipe, tmp_path):
    (tmp_path / "input").mkdir()
    (tmp_path / "input/missing").symlink_to("nowhere")
    done = recipe("call_program.py", tmp_path / "input", tmp_path / "output", status=1)
    assert "RuntimeError: gzip exited with 1: gzip:" in done.stderr
