"""The real dask-cuda and UCX, on the stand-in driver."""

import os

import pytest

from tests.lab.user import found

pytestmark = [pytest.mark.slurm, pytest.mark.rapids]
GIB = 2**30
UUID = "00000000-0000-0000-0000-00000000000"


@pytest.mark.concurrent
def test_dask_cuda_workers_merge_over_ucx(user, stand_in):
    job = user.up("-N2 -c2 --mem=3G --gpus-per-node=2", "--mode ucx -- python examples/merge.py", stand_in)
    log = job.wait()
    assert "4 workers on 2 nodes, UCX tcp on ib0, 4 distinct GPUs" in log and "the result is correct" in log
    assert job.record("summary")["usage"]["gpu_use"] == 0.25
    user.assert_nothing_left()


@pytest.mark.concurrent
def test_each_worker_is_near_its_own_gpu_and_each_role_has_its_ucx_config(user, stand_in):
    near = sorted(os.sched_getaffinity(0))[:2][::-1]
    env = stand_in | {
        "STANDIN_CPUS": f"{near[0]}{near[-1]}",
        "DASK_UCX__NVLINK": "1",
    }
    names = "$CUDA_VISIBLE_DEVICES distributed-ucxx.nvlink distributed-ucxx.create-cuda-context"
    log = user.sbatch(f"-N1 -w node01 --gpus-per-node=2 sbatch/nvlink.sh python describe.py {names}", env).wait()
    roles = found(log)
    first, second = roles["workers"]["node01-0"], roles["workers"]["node01-1"]
    assert (first["$CUDA_VISIBLE_DEVICES"], first["cpus"]) == ("0,1", near[:1])
    assert (second["$CUDA_VISIBLE_DEVICES"], second["cpus"]) == ("1,0", near[-1:])
    assert roles["scheduler"]["$CUDA_VISIBLE_DEVICES"] == "0"
    assert first["store"] == "DeviceHostFile" and second["device_limit"] == int(0.8 * 16 * GIB)
    assert first["device_limit"] == second["device_limit"] - 10**9  # the scheduler's pool is on its GPU
    assert first["address"].startswith("ucx+daskslurm://") and first["nanny"].startswith("tcp+daskslurm://")
    for role in (first, second, roles["scheduler"], roles["command"]):
        assert role["distributed-ucxx.nvlink"] is role["distributed-ucxx.create-cuda-context"] is True
    assert "Dask ignores DASK_UCX__NVLINK" in log


@pytest.mark.concurrent
def test_gpus_named_by_uuid_and_mig_slices(user, stand_in):
    visible = f"GPU-{UUID}1,MIG-{UUID}0"
    script = f"srun env CUDA_VISIBLE_DEVICES={visible} daskslurm up -- python describe.py '$CUDA_VISIBLE_DEVICES'"
    log = user.batch("-N1 -w node01 -c2 --gpus=2", script, stand_in).wait()
    whole, slice_ = (found(log)["workers"][f"node01-{index}"] for index in (0, 1))
    assert whole["$CUDA_VISIBLE_DEVICES"].startswith("GPU-") and whole["device_limit"] == int(0.8 * 16 * GIB)
    assert slice_["$CUDA_VISIBLE_DEVICES"].startswith("MIG-") and slice_["device_limit"] == int(0.8 * 2 * GIB)
    assert "mode tcp (auto: ib is not possible on node01: no active RDMA port" in log


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("-N2 --gpus=3", "2 nodes, 3 workers"),
        ("-N2 --ntasks-per-node=2 --gpus-per-task=1", "2 nodes, 4 workers"),
        ("-w node[01-02] --exclusive", "node02: 2 GPU workers"),
        ("-N1 : -N1 --gpus=2", ": 2 GPU workers"),
        ("-N1", "mode tcp (auto: no GPU workers)"),
    ],
)
@pytest.mark.concurrent
def test_every_gpu_of_the_job_and_no_other_gets_a_worker(user, stand_in, options, expected):
    assert expected in user.up(options, "--dry-run", stand_in).wait()


@pytest.mark.concurrent
def test_auto_takes_nvlink_on_one_node_and_sizes_the_pools(user, stand_in):
    log = user.up("-N1 -c2 --gpus=2", "--dry-run", stand_in | {"STANDIN_NVLINK": "1"}).wait()
    assert "mode nvlink (auto: one node with linked GPUs)" in log and "RMM pool 10.3 GiB to 11.2 GiB" in log
    assert log.count("distributed-ucxx.rmm.pool-size=1000000000") == 1


@pytest.mark.concurrent
def test_exclusive_gpus_are_refused_under_ucx(user, stand_in):
    assert "exclusive-process" in user.up("--gpus=1", "--mode ucx", stand_in | {"STANDIN_EXCLUSIVE": "1"}).wait(69)


@pytest.mark.concurrent
def test_two_workers_on_one_gpu_are_caught(user, stand_in):
    user.write(
        "grab.py", "import ctypes, os\nos.environ['CUDA_VISIBLE_DEVICES'] = '0'\nctypes.CDLL('libcuda.so.1').cuInit(0)"
    )
    log = user.up("-N1 -c2 --gpus=2", "--start-method spawn --preload grab -- true", stand_in).wait(69)
    assert "two workers are on the same GPU" in log


@pytest.mark.concurrent
def test_a_preload_may_start_cuda(user, stand_in):
    user.write("eager.py", "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)")
    assert "2 distinct GPUs" in user.up("-N1 -c2 --gpus=2", "--preload eager -- true", stand_in).wait()


@pytest.mark.parametrize("mode", [pytest.param("tcp", marks=pytest.mark.long), "ucx"])
@pytest.mark.concurrent
def test_mig_slices_start_though_nvml_refuses_their_parents_memory(user, stand_in, mode):
    user.write("job.py", "import runpy, ucxx; runpy.run_path('move_frames.py', run_name='__main__')")
    up = f"daskslurm up --mode {mode} -- python job.py"
    script = f"srun env CUDA_VISIBLE_DEVICES=MIG-{UUID}0,MIG-{UUID}1 {up}"
    log = user.batch("-N1 -c2 --mem=3G --gpus=2", script, stand_in | {"STANDIN_MIG": "1"}).wait()
    assert found(log)["to the second worker"] == {"tcp": "host", "ucx": "device"}[mode]


@pytest.mark.concurrent
def test_cpu_workers_start_on_a_node_with_mig(user, stand_in):
    assert "ready in" in user.up("-N1", "--mode ucx -- true", stand_in | {"STANDIN_MIG": "1"}).wait()


@pytest.mark.concurrent
def test_the_start_of_a_uuid_names_a_gpu(user, stand_in):
    script = (
        "srun env CUDA_VISIBLE_DEVICES=GPU-0000 daskslurm up --mode ucx -- python describe.py '$CUDA_VISIBLE_DEVICES'"
    )
    roles = found(user.batch("-w node01 --gpus=1", script, stand_in).wait())
    seen = [role["$CUDA_VISIBLE_DEVICES"] for role in (roles["workers"]["node01-0"], roles["command"])]
    assert seen == [f"GPU-{UUID}0"] * 2


@pytest.mark.concurrent
def test_a_gpu_with_no_memory_size_starts_and_says_that_it_has_no_pool(user, stand_in):
    env = stand_in | {"STANDIN_UNIFIED": "1", "CUDF_SPILL": "on"}
    log = user.up("-N1 -c2 --mem=3G --gpus=2", "--mode ucx -- python move_frames.py", env).wait()
    assert "gets no RMM pool" in log and found(log)["pools"] == [None, None]


@pytest.mark.concurrent
def test_cudfs_spilling_stays_on_in_workers(user, stand_in):
    code = """
import distributed, json
def options(dask_worker):
    (plugin,) = (one for one in dask_worker.plugins.values() if type(one).__name__ == "CUDFSetup")
    return plugin.spill, plugin.spill_stats
print("FOUND", json.dumps(distributed.Client().run(options).popitem()[1]))
"""
    env = stand_in | {"CUDF_SPILL": "on", "CUDF_SPILL_STATS": "1"}
    assert found(user.up("--gpus=1", ["--", "python", "-c", code], env).wait()) == [True, 1]


@pytest.mark.parametrize("variables", [{}, pytest.param({"UCX_TLS": "tcp,cuda_copy"}, marks=pytest.mark.long)])
@pytest.mark.concurrent
def test_cpu_workers_under_ucx_make_no_context_and_their_tasks_still_may(user, stand_in, variables):
    trace = user.directory / "trace"
    script = f"daskslurm up --device cpu --mode ucx -- sh -c 'echo ready >> {trace}; python move_frames.py'"
    log = user.batch("-N2 --mem=2G --gpus-per-node=1", script, stand_in | variables | {"STANDIN_TRACE": trace}).wait()
    assert trace.read_text().startswith("ready\n") and " context gpu=" in trace.read_text()
    assert found(log)["to the last worker"] == "host"


@pytest.mark.concurrent
def test_a_preload_may_import_ucxx(user, stand_in):
    user.write("early.py", "import ucxx")
    flags = "--mode ucx --worker-option preload=early.py -- python move_frames.py"
    assert found(user.up("-N2 --mem=2G --gpus-per-node=1", flags, stand_in).wait())["to the last worker"] == "device"


def test_an_idle_ucx_worker_does_not_spin(user):
    measure = "import time; t = time.process_time(); await asyncio.sleep(3); return (time.process_time() - t) / 3"
    code = f"import asyncio, distributed\nasync def idle(): {measure}\n"
    code += "print('FOUND', max(distributed.Client().run(idle).values()))"
    assert found(user.up("-N2", ["--mode=ucx", "--", "python", "-c", code]).wait()) < 0.3  # spinning is 0.6 and more
