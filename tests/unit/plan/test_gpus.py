"""Finding GPUs, and planning for them."""

import os
from dataclasses import replace

import pytest

from daskslurm.errors import UsageError
from daskslurm.node import amd, gpus
from daskslurm.plan.model import Refusal
from daskslurm.settings.resolve import resolve
from tests.lab.amd import write_gpus
from tests.unit import nodes
from tests.unit.nodes import GIB, PLAIN, RAPIDS, fabric_node, plan

CPU = min(os.sched_getaffinity(0))


@pytest.mark.parametrize(
    ("value", "ids"),
    [("0,1", ["0", "1"]), (" 1 , 0, ", ["1", "0"]), ("", []), ("-1", []), ("2,-1,0", ["2"]), ("NoDevFiles", None)],
)
def test_a_list_of_gpus_as_people_and_slurm_write_it(value, ids):
    assert gpus.named_in({"V": value}, "V") == ids


@pytest.mark.parametrize(
    ("environ", "granted", "ids", "problem"),
    [
        ({}, None, ["0", "1", "2"], ""),
        ({}, 2, ["0", "1"], ""),
        ({"ROCR_VISIBLE_DEVICES": "1,2", "CUDA_VISIBLE_DEVICES": "1,2"}, 2, ["1", "2"], ""),
        ({"ROCR_VISIBLE_DEVICES": "1,2", "HIP_VISIBLE_DEVICES": "1"}, 2, ["2"], ""),
        ({"CUDA_VISIBLE_DEVICES": "2"}, 1, ["2"], ""),
        ({"ROCR_VISIBLE_DEVICES": "GPU-000000000000ABC1"}, 1, ["GPU-000000000000ABC1"], ""),
        ({"ROCR_VISIBLE_DEVICES": "2,3"}, 2, ["2"], "AMD's driver has no GPU 3"),
    ],
)
def test_amds_gpus(tmp_path, environ, granted, ids, problem):
    write_gpus(tmp_path / "sys/class", tmp_path / "dev/dri", [CPU] * 3)
    found, said = amd.find_gpus(granted, environ, tmp_path)
    assert ([gpu.id for gpu in found], said) == (ids, problem)
    assert {(gpu.memory, gpu.cpus, gpu.vendor) for gpu in found} == {(64 * GIB, (CPU,), "AMD")}


def test_an_amd_gpu_that_cannot_be_opened_gets_no_number(tmp_path):
    write_gpus(tmp_path / "sys/class", tmp_path / "dev/dri", [CPU] * 3)
    (tmp_path / "dev/dri/renderD128").unlink()
    found, _ = amd.find_gpus(None, {}, tmp_path)
    assert [(gpu.id, gpu.uuid[-1]) for gpu in found] == [("0", "1"), ("1", "2")]


@pytest.mark.parametrize("mode", ["tcp", "ucx", "nvlink", "ib"])
def test_the_scheduler_sees_the_first_gpu_in_every_mode(mode):
    assert plan([fabric_node()], mode=mode).scheduler_role.env["CUDA_VISIBLE_DEVICES"] == "0"


@pytest.mark.parametrize(
    ("memory", "options", "maximum"),
    [
        (80, {}, 72),
        (16, {}, 14),
        (10, {}, 8.5),
        (80, {"rmm_pool_size": 0.95}, 76),
        (80, {"device_memory_limit": 0.9}, 76),
        (80, {"rmm_pool_size": 0}, 0),
        (80, {"worker_option": {"rmm_managed_memory": True}}, 0),
    ],
)
def test_a_pools_maximum_leaves_room_unless_the_user_has_asked_for_more(memory, options, maximum):
    made = plan([fabric_node(gpus=nodes.gpus(2, memory * GIB))], mode="ib", **options)
    assert made.head.workers[1].gpu.pool_maximum == maximum * GIB


@pytest.mark.rapids
@pytest.mark.parametrize(("free", "size"), [(16, 10), (10.5, 10), (10.25, 9.75), (6, 3), (0.75, 0.25)])
def test_a_restarted_workers_pool_leaves_room_for_its_context(free, size):
    from daskslurm.worker.pools import pool_that_fits

    assert pool_that_fits(10 * GIB, int(free * GIB)) == size * GIB


def test_managed_memory_keeps_auto_from_nvlink():
    linked, managed = [fabric_node(ports=(), gpus=nodes.gpus(2, nvlink=True))], {"rmm_managed_memory": True}
    assert plan(linked, worker_option=managed).shared.mode == "tcp"
    with pytest.raises(Refusal, match="cannot move managed memory"):
        plan(linked, mode="nvlink", worker_option=managed)


@pytest.mark.parametrize(
    ("changes", "options", "warning"),
    [
        ({"gpus": nodes.gpus(1, 0)}, {"mode": "ucx"}, "gets no RMM pool"),
        ({"gpus": nodes.gpus(1, 0)}, {"mode": "tcp", "rmm_pool_size": 0.5}, "gets no RMM pool"),
        ({"gpus": nodes.gpus(1, 0)}, {"mode": "tcp", "device_memory_limit": 4e9}, "has no effect"),
        ({"gpus": nodes.gpus(1, 0)}, {"mode": "ucx", "rmm_pool_size": 4e9}, None),
        ({"versions": RAPIDS | {"cupy": "14"}}, {}, "without numba"),
        ({"versions": RAPIDS | {"cupy": "14", "numba": "1"}}, {}, None),
        ({}, {"device": "gpu-plain", "rmm_pool_size": 0.5}, "has no effect"),
    ],
)
def test_what_cannot_be_honoured_is_said(changes, options, warning):
    warnings = plan([fabric_node(**changes)], **options).warnings
    assert [warning in line for line in warnings] == [True] if warning else not warnings


@pytest.mark.parametrize(("value", "on"), [("on", True), ("True", True), ("1", True), ("off", False), ("0", False)])
def test_cudfs_spilling_follows_its_variable(value, on):
    for made in (
        plan([fabric_node(variables={"CUDF_SPILL": value})]),
        plan([fabric_node()], env={"CUDF_SPILL": value}),
    ):
        assert made.head.worker_role.options.get("enable_cudf_spill", False) is on


def test_plain_workers_need_no_rapids_and_get_no_pool_or_context():
    assert plan([fabric_node(versions=PLAIN)], device="gpu-plain").shared.mode == "tcp"
    made = plan([fabric_node(gpus=nodes.gpus(2, exclusive=True))], device="gpu-plain", mode="ib")
    assert [(one.gpu.env, one.gpu.pool) for one in made.head.workers] == [
        ({"CUDA_VISIBLE_DEVICES": n}, 0) for n in "01"
    ]
    assert made.scheduler_role.config == {
        "distributed-ucxx.create-cuda-context": False,
        "distributed-ucxx.rmm.pool-size": None,
    }


def test_a_missing_dask_cuda_leads_to_plain_workers():
    with pytest.raises(Refusal, match="--device gpu-plain"):
        plan([fabric_node(versions=PLAIN)])


def test_a_lone_node_with_one_failing_gpu_is_refused_and_a_job_with_no_driver_is_warned():
    with pytest.raises(Refusal, match="GPU 3: lost"):
        plan([fabric_node(gpus=nodes.gpus(3), gpu_problem="GPU 3: lost")])
    without = replace(fabric_node(), gpus=(), gpu_problem="no driver")
    assert "starting CPU workers" in plan([without]).warnings[0]


def test_the_option_as_people_type_it(home):
    assert resolve({"device": "GPU_plain"}).device == "gpu-plain"
    with pytest.raises(UsageError, match="nvlink needs dask-cuda's GPU workers"):
        resolve({"device": "gpu-plain", "mode": "nvlink"})
