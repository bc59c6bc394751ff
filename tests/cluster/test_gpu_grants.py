"""Which GPUs a job may use, where Slurm manages them and where it does not."""

import re
import sys

import pytest

from tests.lab.user import found

pytestmark = pytest.mark.slurm
DESCRIBE = "-- python describe.py $CUDA_VISIBLE_DEVICES"


@pytest.fixture(scope="class")
def unmanaged(lab):
    files = {path: path.read_text() for path in (lab.conf, lab.conf.with_name("gres.conf"))}
    lab.conf.write_text(re.sub(r" Gres=\S+", "", files[lab.conf]))
    lab.conf.with_name("gres.conf").write_text("")
    lab.restart()
    yield
    for path, content in files.items():
        path.write_text(content)
    lab.restart()


def visible(log):
    return [worker["$CUDA_VISIBLE_DEVICES"] for _, worker in sorted(found(log)["workers"].items())]


@pytest.mark.concurrent
def test_gpus_in_view_that_slurm_has_not_granted_are_left_alone(user, stand_in):
    assert "the job was not given the 2 GPUs here" in user.up("-N1", "--dry-run", stand_in).wait()
    for exported in ({}, {"CUDA_VISIBLE_DEVICES": "0"}, {"HIP_VISIBLE_DEVICES": "0"}):
        assert "may be other jobs'" in user.up("-N1", "--device gpu-plain --dry-run", stand_in | exported).wait(69)


@pytest.mark.parametrize(("granted", "warned"), [(1, True), (2, False)])
@pytest.mark.concurrent
def test_gpus_that_slurm_counts_and_does_not_name(user, stand_in, granted, warned):
    unnamed = "env -u CUDA_VISIBLE_DEVICES -u ROCR_VISIBLE_DEVICES -u GPU_DEVICE_ORDINAL"
    log = user.run(f"srun -N1 -c2 --gpus={granted} {unnamed} daskslurm up --device gpu-plain --dry-run", env=stand_in)
    assert f"{granted} plain GPU worker" in log and ("does not say which GPUs are the job's" in log) == warned


@pytest.mark.concurrent
def test_another_jobs_failing_gpu_does_not_matter(user, stand_in):
    ours = "CUDA_VISIBLE_DEVICES=GPU-00000000-0000-0000-0000-000000000001"
    command = f"srun -w node01 --gpus=1 env {ours} daskslurm up --device gpu-plain --dry-run"
    assert "1 plain GPU worker" in user.run(command, env=stand_in | {"STANDIN_LOST": "node01:0"})


@pytest.mark.concurrent
def test_a_node_with_a_failing_gpu_is_a_failed_node(user, stand_in):
    env, options = stand_in | {"STANDIN_LOST": "node02:1"}, "-w node[01-02] -c2 --gpus-per-node=2"
    log = user.up(options, "--device gpu-plain -- true", env).wait(69)
    assert "failed on node02" in log and "GPU 1: GPU is lost" in log
    log = user.up(options, "--device gpu-plain --min-nodes 1 -- true", env).wait()
    assert "going on without node02: a GPU here fails" in log and "2 workers on 1 node" in log


@pytest.mark.usefixtures("unmanaged")
class TestWhereSlurmManagesNoGpus:
    def test_auto_warns_and_leaves_them(self, user, stand_in):
        log = user.up("-N2", "--dry-run", stand_in | {"CUDA_VISIBLE_DEVICES": "1"}).wait()
        assert "not given the 1 GPU here" in log and "pass --device gpu" in log and "node02: 1 worker (" in log

    @pytest.mark.rapids
    def test_device_gpu_takes_them(self, user, stand_in):
        assert visible(user.up("-N2 -c2", f"--device gpu {DESCRIBE}", stand_in).wait()) == ["0,1", "1,0"] * 2

    def test_without_scontrol_the_advice_works(self, user, stand_in):
        up = f"PATH=/nowhere {sys.executable} -m daskslurm up --device gpu-plain --dry-run"
        assert "srun env CUDA_VISIBLE_DEVICES=" in user.run(f"srun env {up}", status=69, env=stand_in)
        assert "2 plain GPU workers" in user.run(f"srun env CUDA_VISIBLE_DEVICES=0,1 {up}", env=stand_in)

    def test_an_exported_choice_holds_on_every_node(self, user, stand_in):
        log = user.up("-N2", f"--device gpu-plain {DESCRIBE}", stand_in | {"CUDA_VISIBLE_DEVICES": "1"}).wait()
        assert visible(log) == ["1", "1"]
