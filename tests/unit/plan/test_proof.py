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


def test_the_ring_crosses_rails_and_gpu_memory_also_goes_to_a_neighbour():
    probes = {probe.worker: probe for probe in proof.ring(members(4, 4))}
    assert all(probe.peer[-1] != name[-1] for name, probe in probes.items())
    assert probes["n2-3"].gpu_peers == ("n1-0", "n2-0")


def test_gpu_memory_goes_only_between_gpu_workers():
    assert [probe.gpu_peers for probe in proof.ring(members(1, 0)) if probe.gpu_peers] == []


@pytest.mark.parametrize("auto", [False, True])
def test_lanes_that_cannot_be_told_between_nodes_are_a_warning(auto):
    (warning,) = judge(members(1, 1, 1), lambda worker: RDMA if worker == "n1-0" else (), auto).warnings
    assert warning.startswith("RDMA NOT PROVEN on n[2-3]")
    assert not judge(members(2), lambda _: (), auto).warnings


@pytest.mark.parametrize(
    ("details", "tcp_may_work"),
    [({"device_error": "x"}, True), ({"unreachable": "x"}, True), ({"device_error": "x", "gpu_error": "x"}, False)],
)
def test_only_faults_of_ucx_are_reason_to_try_tcp(details, tcp_may_work):
    found = judge(members(1, 1), lambda _: RDMA, **details)
    assert set(found.faults) == {"n1", "n2"} and bool(found.ucx_fault) == tcp_may_work


def test_over_tcp_gpu_memory_that_does_not_move_ends_nothing():
    found = proof.judge(members(1, 1), [Finding("n1-0", "n2-0", device_error="no rmm")], "tcp", False)
    assert not found.faults and found.warnings == ["GPU memory cannot be moved on n1: no rmm"]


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


def test_a_job_of_one_node_takes_its_lanes_from_the_calls_to_other_jobs():
    nodes = members(1)
    found = judge(nodes, lambda _: (), gpu="a")
    proof.judge_outward(found, nodes, [Finding("n1-0", "n2-0", RDMA, device_moved=True)], "ib", False)
    assert found.transport == "UCX rc_mlx5 on mlx5_0:1, 1 distinct GPU, GPU memory moved intact"
