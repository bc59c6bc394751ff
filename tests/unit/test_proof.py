import pytest

from daskslurm.plan import proof
from daskslurm.plan.proof import Finding
from tests.unit.nodes import fabric_node, gpus, plan

RDMA = (("rc_mlx5", "mlx5_0:1"), ("ud_mlx5", "mlx5_0:1"), ("tcp", "eth0"))
TCP = (("tcp", "eth0"),)


def members(*gpu_counts):
    return list(
        plan([fabric_node(n, gpus=gpus(count)) for n, count in enumerate(gpu_counts, 1)], mode="ib").nodes.values()
    )


def judge(nodes, lanes, auto=False, **details):
    findings = [Finding(one.worker, one.peer, lanes(one.worker), **details) for one in proof.ring(nodes)]
    return proof.judge(nodes, findings, "ib", auto)


def test_every_worker_probes_once_and_on_another_node():
    probes = proof.ring(members(4, 1, 2))
    assert len({probe.worker for probe in probes}) == len(probes) == 7
    assert all(probe.worker.split("-")[0] != probe.peer.split("-")[0] for probe in probes)


def test_a_tcp_lane_beside_rdma_lanes_is_fine():
    found = judge(members(2, 2), lambda _: RDMA)
    assert found.transport == "UCX rc_mlx5 on mlx5_0:1, GPUs not verified" and not found.faults


@pytest.mark.parametrize("auto", [False, True])
def test_one_worker_without_rdma_is_a_fault_or_under_auto_a_warning(auto):
    found = judge(members(2, 2), lambda worker: TCP if worker == "n2-1" else RDMA, auto)
    assert list(found.faults) == ([] if auto else ["n2"])
    assert [warning.startswith("NO RDMA on n2") for warning in found.warnings] == [True] * auto


@pytest.mark.parametrize(("counts", "lanes"), [((2,), TCP), ((1,), ()), ((1, 1), ())])
def test_what_cannot_be_told_is_not_verified(counts, lanes):
    found = judge(members(*counts), lambda _: lanes)
    assert "not verified (" in found.transport and not found.faults


def test_two_workers_on_one_gpu():
    assert list(judge(members(2, 1), lambda _: RDMA, gpu="same").faults) == ["n1"]
