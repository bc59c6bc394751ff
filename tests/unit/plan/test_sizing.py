import pytest
from hypothesis import given
from hypothesis import strategies as st

from daskslurm.plan.describe import overview
from daskslurm.plan.model import Refusal
from tests.unit.nodes import GIB, PLAIN, RAPIDS, fabric_node, gpus, node, plan

shares = st.tuples(st.integers(1, 256), st.integers(2**26, 2**41), st.integers(0, 8), st.sampled_from([1, 5, 80]))
options = st.fixed_dictionaries(
    {},
    optional={
        "workers_per_node": st.integers(1, 40),
        "threads_per_worker": st.integers(1, 16),
        "memory_limit": st.integers(2**20, 2**37),
        "rmm_pool_size": st.sampled_from([0, 0.1, 0.9, 1, 4e9]),
        "mode": st.sampled_from(["tcp", "ucx", "nvlink"]),
    },
)


@given(st.lists(shares, min_size=1, max_size=4), options)
def test_any_nodes_get_a_plan_within_their_shares_or_a_clear_refusal(shares, options):
    nodes = [
        node(number, cpus=cpus, memory=memory, gpus=gpus(count, size * GIB), versions=RAPIDS)
        for number, (cpus, memory, count, size) in enumerate(shares, 1)
    ]
    try:
        made = plan(nodes, **options)
    except Refusal as refusal:
        assert refusal.by_node and all(error.cause and error.fix for error in refusal.by_node.values())
        return
    for facts in nodes:
        workers = made.nodes[facts.name].workers
        assert workers and all(worker.threads >= 1 for worker in workers)
        assert sum(worker.threads for worker in workers) <= max(facts.cpus, len(facts.gpus))
        assert sum(worker.memory for worker in workers) <= facts.memory
        assert len({worker.gpu.uuid for worker in workers if worker.gpu}) == (len(workers) if facts.gpus else 0)
    if first := made.head.workers[0].gpu:
        schedulers = made.scheduler_role.config.get("distributed-ucxx.rmm.pool-size") or 0
        assert first.pool + schedulers <= nodes[0].gpus[0].memory


@given(st.integers(1, 512), st.integers(GIB, 2**41))
def test_by_default_every_cpu_is_used_and_the_first_node_keeps_room(cpus, memory):
    head, other = plan([node(1, cpus=cpus, memory=memory), node(2, cpus=cpus, memory=memory)]).nodes.values()
    assert sum(worker.threads for worker in other.workers) == cpus
    assert sum(worker.threads for worker in head.workers) >= max(1, cpus - 2)
    assert sum(worker.memory for worker in head.workers) <= memory - GIB // 2


@pytest.mark.parametrize(
    ("options", "threads", "cap"),
    [
        ({}, [2] * 8, "1"),
        ({"workers_per_node": 3}, [6, 5, 5], "1"),
        ({"threads_per_worker": 5}, [5] * 3, "1"),
        ({"workers_per_node": 2, "threads_per_worker": 2}, [2, 2], "4"),
        ({"memory_limit": 20 * GIB}, [6, 5, 5], "1"),
    ],
)
def test_shapes_of_a_node_with_16_cpus(options, threads, cap):
    second = plan([node(1), node(2)], **options).nodes["n2"]
    assert [worker.threads for worker in second.workers] == threads
    assert second.worker_role.env["OPENBLAS_NUM_THREADS"] == cap


def test_pools_leave_room_for_the_schedulers_and_only_it_has_one_in_its_config():
    made = plan([fabric_node(1), fabric_node(2)], mode="ib")
    pools = [worker.gpu.pool for one in made.nodes.values() for worker in one.workers]
    assert pools[1:] == [56 * GIB] * 7 and pools[0] == pytest.approx(56 * GIB - 1e9, abs=256)
    key = "distributed-ucxx.rmm.pool-size"
    assert [role.config[key] for role in (made.scheduler_role, made.head.worker_role, made.command_role)] == [
        10**9,
        None,
        None,
    ]
    visible = [worker.gpu.env["CUDA_VISIBLE_DEVICES"] for worker in made.head.workers]
    assert visible == ["0,1,2,3", "1,2,3,0", "2,3,0,1", "3,0,1,2"]


@pytest.mark.parametrize("options", [{"mode": "ib", "rmm_pool_size": 0}, {"mode": "tcp"}])
def test_no_pool_anywhere(options):
    made = plan([fabric_node()], **options)
    assert not any(worker.gpu.pool for worker in made.head.workers)
    assert not made.scheduler_role.config.get("distributed-ucxx.rmm.pool-size")


@pytest.mark.parametrize(
    ("memory", "options", "threads", "said"),
    [
        (64 * GIB, {}, [1] * 14, "each worker has one thread, since"),
        (4 * GIB, {}, [1] * 6, "each worker has one thread, since"),
        (64 * GIB, {"threads_per_worker": 7}, [7, 7], ""),
        (64 * GIB, {"workers_per_node": 2}, [7, 7], "crashes a worker of several threads"),
        (4 * GIB, {"worker_option": {"nthreads": 8}}, [1] * 6, "leave out --worker-option nthreads"),
        (
            4 * GIB,
            {"worker_option": {"nthreads": 4}, "shebang": "#!/bin/sh"},
            [1] * 6,
            "to cores, and leave --nthreads",
        ),
        (4 * GIB, {"worker_option": {"nthreads": 1}}, [1] * 6, ""),
    ],
)
def test_netcdf4_gets_workers_of_one_thread(memory, options, threads, said):
    made = plan([node(memory=memory, versions=PLAIN | {"netCDF4": "1"})], **options)
    shown = "\n".join(overview(made, [], 6))
    assert [worker.threads for worker in made.head.workers] == threads
    assert said in shown and ("netCDF4" in shown) == bool(said)
