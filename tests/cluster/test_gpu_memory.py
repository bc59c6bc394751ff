"""Pools and transfers, with the real dask-cuda and UCX's real CUDA transports, on the stand-in driver."""

import json
import re

import pytest

from tests.lab.user import found

pytestmark = [pytest.mark.slurm, pytest.mark.rapids, pytest.mark.concurrent]
GIB = 2**30
POOL = int(0.7 * 16 * GIB) // 256 * 256
ONE_NODE = "-N1 -c2 --mem=3G --gpus=2"
TWO_NODES = "-N2 -c2 --mem=3G --gpus-per-node=2"
FIRST_NODE, FIRST_TWO_NODES = f"{ONE_NODE} -w node01", f"{TWO_NODES} -w node[01-02]"
THROUGH_THE_SCHEDULER = {"gathered": "host", "scattered": "host", "in a graph": "pickle"}


@pytest.mark.parametrize("flags", ["--mode ucx", pytest.param("--mode nvlink --security none", marks=pytest.mark.long)])
def test_by_default_pools_are_on_and_device_memory_moves_as_it_is(user, stand_in, flags):
    trace = user.directory / "trace"
    log = user.up(TWO_NODES, f"{flags} -- python move_frames.py", stand_in | {"STANDIN_TRACE": str(trace)}).wait()
    assert "UCX tcp on ib0, 4 distinct GPUs, GPU memory moved intact" in log
    assert found(log) == THROUGH_THE_SCHEDULER | {
        "to the last worker": "device",
        "to the second worker": "device",
        "pools": [[POOL - 10**9, 14 * GIB - 10**9], *[[POOL, 14 * GIB]] * 3],
        "scheduler pool": [10**9, 2 * 10**9],
    }
    # cuda_ipc inside a node, and cuda_copy on the way to another.
    steps = {line.split(maxsplit=1)[1] for line in trace.read_text().splitlines()}
    assert {f"ipc-open bytes={POOL}", "copy D2D bytes=2000000"} <= steps
    user.assert_nothing_left()


def test_over_tcp_the_scheduler_unpickles_a_gpu_object_too(user, stand_in):
    log = user.up(TWO_NODES, "-- python move_frames.py", stand_in).wait()
    assert "tcp on ib0, 4 distinct GPUs, GPU memory moved intact" in log
    assert found(log).items() >= (THROUGH_THE_SCHEDULER | {"to the last worker": "host", "pools": [None] * 4}).items()


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"UCX_MODULES": "^cuda"}, "it has no CUDA transport here"),
        pytest.param({"UCX_TLS": "tcp,sm"}, "it has no CUDA transport here", marks=pytest.mark.long),
        ({"STANDIN_CORRUPT": "1"}, "a buffer arrived damaged"),
    ],
)
def test_a_ucx_that_cannot_move_gpu_memory_is_refused(user, stand_in, variables, cause):
    log = user.up(ONE_NODE, "--mode ucx -- true", stand_in | variables).wait(69)
    assert f"UCX cannot move GPU memory: {cause}" in log and "built with CUDA" in log and "ready in" not in log


@pytest.mark.long
def test_a_worker_that_the_buffer_crashes_is_not_blamed_on_a_firewall(user, stand_in):
    crash = "worker.handlers['daskslurm_probe_device'] = lambda **_: ctypes.string_at(0)"
    user.write("crash.py", f"import ctypes\ndef dask_setup(worker): {crash}")
    log = user.up(ONE_NODE, "--mode ucx --worker-option preload=crash.py -- true", stand_in).wait(69)
    assert "UCX cannot move GPU memory: a worker died or hung as it sent a buffer" in log


def test_auto_starts_again_over_tcp_and_says_why(user, stand_in):
    job = user.up(FIRST_NODE, "-- python move_frames.py", stand_in | {"STANDIN_NVLINK": "1", "UCX_MODULES": "^cuda"})
    log = job.wait()
    assert "WARNING: starting again in mode tcp (auto: nvlink failed on node01: UCX cannot move GPU memory" in log
    assert "2 workers on 1 node, tcp on" in log and job.record("progress")["mode"] == "tcp"
    assert found(log)["to the last worker"] == "host" and "restarting" not in log
    user.assert_nothing_left()


def test_a_restarted_worker_gets_its_pool_from_the_neighbour_that_holds_it(user, stand_in):
    log = user.up(
        FIRST_NODE, "--mode nvlink -- python lose_gpu_worker.py", stand_in | {"STANDIN_COUNT_USE": "1"}
    ).wait()
    assert "worker node01-1 holds the GPU memory of node01-0; restarting it" in log
    assert found(log) == {"replaced": ["node01-0", "node01-1"], "pools": [POOL - 10**9, POOL], "moved": "device"}


@pytest.mark.long
def test_a_request_to_a_worker_that_is_closing_does_not_hang(user, stand_in):
    flags = "--mode nvlink -- python lose_gpu_worker.py keep-asking"
    log = user.up(FIRST_NODE, flags, stand_in | {"STANDIN_COUNT_USE": "1"}).wait()
    assert found(log)["replaced"] == ["node01-0", "node01-1"]


@pytest.mark.long
def test_where_the_pool_fits_no_other_worker_is_restarted(user, stand_in):
    flags = "--mode nvlink --rmm-pool-size 2GiB -- python lose_gpu_worker.py"
    log = user.up(FIRST_NODE, flags, stand_in | {"STANDIN_COUNT_USE": "1"}).wait()
    assert found(log) == {"replaced": ["node01-0"], "pools": [2 * GIB] * 2, "moved": "device"}


@pytest.mark.long
def test_where_the_command_holds_the_gpu_a_worker_restarts_with_less_and_says_so(user, stand_in):
    flags = "--mode tcp --rmm-pool-size 0.7 -- python lose_gpu_worker.py hog"
    log = user.up(FIRST_NODE, flags, stand_in | {"STANDIN_COUNT_USE": "1"}).wait()
    assert re.search(r"warning: worker node01-0 restarts with an RMM pool of 3\S* GiB, not 11.2 GiB", log)
    assert found(log)["replaced"] == ["node01-0"] and found(log)["pools"][0] < 4 * GIB


@pytest.mark.long
def test_doctor_measures_gpu_to_gpu_and_names_each_transport(user, stand_in):
    command = f"salloc -Q {FIRST_TWO_NODES} daskslurm doctor --bandwidth --mode ucx --json --env SECRET=x --env UCX_A=b"
    report = json.loads(user.run(command, env=stand_in))
    assert [(link["from"], link["to"], link["same_node"], link["transport"]) for link in report["gpu_links"]] == [
        ("node01-0", "node01-1", True, "UCX cuda_ipc"),
        ("node02-0", "node02-1", True, "UCX cuda_ipc"),
        ("node01-0", "node02-1", False, "UCX tcp on ib0"),
        ("node02-0", "node01-1", False, "UCX tcp on ib0"),
    ]
    assert all(link["bytes_per_second"] > 0 for link in report["gpu_links"] + report["links"])
    worker, node = report["workers"]["node02-1"], report["nodes"]["node02"]
    assert worker["device_moved"] and ["tcp", "ib0"] in worker["lanes"] and "libucp" in worker["library"]
    assert node["gpus"][0]["driver"] == "575.0" and node["kernel"] and "cuda" in node["ucx"]["modules"]
    assert (report["mode"], report["failures"], report["settings"]["env"]) == ("ucx", [], {"UCX_A": "b"})
    assert report["slurm"].startswith("slurm")


@pytest.mark.long
def test_doctor_does_not_name_cuda_ipc_where_the_gpus_cannot_use_it(user, stand_in):
    command = f"salloc -Q {ONE_NODE} daskslurm doctor --bandwidth --mode ucx --json"
    (link,) = json.loads(user.run(command, env=stand_in | {"STANDIN_APART": "1"}))["gpu_links"]
    assert link["transport"] == "UCX tcp on ib0" and ["cuda_ipc", "cuda"] in link["lanes"]


def test_doctors_table_shows_gpu_links_over_tcp_too(user, stand_in):
    shown = user.run(f"salloc -Q {FIRST_NODE} daskslurm doctor --bandwidth", env=stand_in)
    assert re.search(r"GPU to GPU\n  inside a node  node01-0 -> node01-1  \S+ .iB/s  tcp, through host memory", shown)


def test_doctors_report_of_a_failed_proof_holds_the_cause(user, stand_in):
    command = f"salloc -Q {FIRST_NODE} daskslurm doctor --bandwidth --mode ucx --json > report.json"
    user.run(["sh", "-c", command], status=69, env=stand_in | {"UCX_MODULES": "^cuda"})
    report = json.loads((user.directory / "report.json").read_text())
    assert "UCX cannot move GPU memory" in report["failures"][0]["cause"]
    assert report["workers"]["node01-0"]["device_error"] == "it has no CUDA transport here"
    assert report["nodes"]["node01"]["variables"]["UCX_MODULES"] == "^cuda"


def test_the_extra_brings_what_dask_needs_to_move_an_rmm_buffer(user, stand_in):
    """A CuPy array takes the same serialisers, and CuPy itself cannot run here."""
    code = """
import distributed, rmm
client = distributed.Client()
first, second = client.nthreads()
made = client.submit(rmm.DeviceBuffer.to_device, b"7" * 100_000, workers=[first])
moved = client.submit(lambda buffer: buffer.tobytes(), made, workers=[second]).result()
print("intact:", moved == made.result().tobytes() == b"7" * 100_000)
"""
    assert "intact: True" in user.up(ONE_NODE, ["--mode=ucx", "--", "python", "-c", code], stand_in).wait()
