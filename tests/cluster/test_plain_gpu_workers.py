"""`--device gpu-plain`, which needs nothing of RAPIDS."""

import os

import pytest

from tests.lab import amd
from tests.lab.user import found

pytestmark = pytest.mark.slurm
NEAR = sorted(os.sched_getaffinity(0))[:2][::-1]
DESCRIBE = "--device gpu-plain -- python describe.py $CUDA_VISIBLE_DEVICES $ROCR_VISIBLE_DEVICES $HIP_VISIBLE_DEVICES"


def seen(role):
    return [role[f"${vendor}_VISIBLE_DEVICES"] for vendor in ("CUDA", "ROCR", "HIP")]


@pytest.mark.parametrize("start_method", ["forkserver", pytest.param("spawn", marks=pytest.mark.long)])
@pytest.mark.concurrent
def test_each_worker_sees_one_of_nvidias_gpus_and_runs_near_it(user, stand_in, start_method):
    user.write("dask_cuda.py", "raise ImportError('a plain worker must not need this')")
    env = stand_in | {"STANDIN_CPUS": f"{NEAR[0]}{NEAR[-1]}"}
    log = user.up("-N2 -c4 --gpus-per-node=2", f"--start-method {start_method} {DESCRIBE}", env).wait()
    assert "2 plain GPU workers" in log and "4 workers on 2 nodes, tcp on ib0, 4 distinct GPUs" in log
    roles = found(log)
    for name, worker in roles["workers"].items():
        index = int(name[-1])
        assert (seen(worker)[0], worker["cpus"]) == (str(index), [NEAR[-index]])
        assert worker["store"] != "DeviceHostFile"
    assert (seen(roles["scheduler"])[0], seen(roles["command"])[0]) == ("0", "0,1")


def test_each_worker_sees_one_of_amds_gpus_and_runs_near_it(user, alter):
    classes, devices = user.directory / "class", user.directory / "dev"
    amd.write_gpus(classes, devices / "dri", [NEAR[0], NEAR[-1]])
    (classes / "net").mkdir()
    mounts = f"""
        cp -a /sys/class/net/. {classes}/net; mount --bind {classes} /sys/class
        cp -a /dev/null /dev/zero /dev/urandom /dev/random {devices}; ln -s /proc/self/fd {devices}/fd
        mkdir {devices}/shm; mount --bind /dev/shm {devices}/shm; mount --rbind {devices} /dev
    """
    alter("node01", mounts, f"umount -l /dev /sys/class {devices}/shm")
    log = user.up("-w node01 -c4 --gpus=2", DESCRIBE).wait()
    first, second = (found(log)["workers"][f"node01-{index}"] for index in (0, 1))
    assert (seen(first), first["cpus"]) == (["0", "0", "0"], NEAR[:1])
    assert (seen(second), second["cpus"]) == (["0", "1", "0"], NEAR[-1:])
    assert "warning" not in log


@pytest.mark.concurrent
def test_without_a_drivers_description_slurms_names_are_used_with_a_warning(user):
    log = user.up("-N1 -c2 --gpus=2", DESCRIBE).wait()
    assert "taken on Slurm's word" in log and "GPUs not verified" in log
    assert [seen(worker)[1] for _, worker in sorted(found(log)["workers"].items())] == ["0", "1"]


@pytest.mark.concurrent
def test_a_task_may_start_processes_and_finds_cuda_not_yet_started(user, stand_in):
    code = """
import distributed, multiprocessing
def load():
    child = multiprocessing.get_context("fork").Process()
    child.start(), child.join()
    return child.exitcode, "libcuda" in open("/proc/self/maps").read()
print("the task gave", distributed.Client().submit(load).result())
"""
    log = user.up("--gpus=1", ["--device=gpu-plain", "--", "python", "-c", code], stand_in).wait()
    assert "1 distinct GPU" in log and "the task gave (0, False)" in log


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [("", 0, "starting CPU workers"), ("--device gpu", 69, "driver does not answer"), ("--device cpu", 0, "the first")],
)
@pytest.mark.concurrent
def test_messages_lead_to_it(user, flags, status, message):
    log = user.up("-N1 -c2 --gpus=2", f"{flags} --dry-run").wait(status)
    assert message in log and "--device gpu-plain" in log
