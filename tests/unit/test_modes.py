import pytest

from daskslurm.node.rdma import Port
from daskslurm.node.software import Ucx
from daskslurm.node.spill import Disk
from daskslurm.plan.model import Refusal
from tests.unit.nodes import GIB, PLAIN, fabric_node, gpus, node, plan


@pytest.mark.parametrize(
    ("nodes", "options", "mode", "reason"),
    [
        ([fabric_node(1), fabric_node(2)], {}, "ib", "can do RDMA"),
        ([fabric_node(1), fabric_node(2, ucx=Ucx())], {}, "tcp", "n2: the UCX from PyPI is built without verbs"),
        ([fabric_node(1), fabric_node(2, gpus=())], {}, "tcp", "no GPU workers on n2"),
        ([fabric_node(ports=(), gpus=gpus(2, nvlink=True))], {}, "nvlink", "linked"),
        ([fabric_node(ports=(), gpus=gpus(1, nvlink=True))], {}, "tcp", "no active RDMA port"),
        ([fabric_node(gpus=gpus(2, nvlink=True, exclusive=True))], {}, "tcp", "exclusive-process"),
        ([fabric_node()], {"security": "tls"}, "tcp", "TLS"),
    ],
)
def test_auto_says_why(nodes, options, mode, reason):
    made = plan(nodes, **options)
    assert made.shared.mode == mode and reason in made.reason


@pytest.mark.parametrize(
    ("changes", "options", "cause", "fix"),
    [
        ({"ports": (Port("mlx5_0:1", "DOWN", 10, "InfiniBand"),)}, {"mode": "ib"}, "mlx5_0:1 is DOWN", "--mode tcp"),
        ({"ucx": Ucx(problem="the UCX in /usr is 1.13.1")}, {"mode": "ib"}, "1.13.1", "--ucx-prefix"),
        ({"ucx": Ucx(problem="no libucp.so")}, {"mode": "ucx", "ucx_prefix": "/x"}, "no libucp.so", "--ucx-prefix"),
        ({"memlock": 65536}, {"mode": "ib"}, "64 KiB", "LimitMEMLOCK"),
        ({"versions": PLAIN, "gpus": ()}, {"mode": "ucx"}, "distributed-ucxx", "daskslurm[cu12]"),
        ({"versions": PLAIN}, {}, "dask-cuda is not installed", "--device cpu"),
        ({"gpus": (), "gpu_problem": "no driver"}, {}, "while others of the job work (no driver)", "--exclude"),
        ({"versions": PLAIN | {"python": "3.12.0"}}, {}, "python is 3.12.0 here, but 3.11.2 on n1", "one Python"),
    ],
)
def test_a_refusal_names_the_node_the_cause_and_the_fix(changes, options, cause, fix):
    with pytest.raises(Refusal) as refused:
        plan([fabric_node(1), fabric_node(2, **changes)], **options)
    assert list(refused.value.by_node) == ["n2"] and cause in refused.value.cause and fix in refused.value.fix


def test_ib_leaves_transports_and_devices_to_ucx_and_loads_the_sites():
    made = plan([fabric_node(variables={"LD_LIBRARY_PATH": "/mine"})], mode="ib")
    for role in (made.scheduler_role, made.head.worker_role, made.command_role):
        assert not {"UCX_TLS", "UCX_NET_DEVICES"} & role.env.keys()
        assert set(role.config) == {"distributed-ucxx.create-cuda-context", "distributed-ucxx.rmm.pool-size"}
        assert role.env["LD_LIBRARY_PATH"] == "/opt/ucx/lib:/mine"
        assert role.env["RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY"] == "true"


@pytest.mark.parametrize(
    ("mode", "variables", "warning"),
    [
        ("ib", {"UCX_TLS": "tcp,cuda"}, "rules out RDMA"),
        ("ib", {"UCX_TLS": "^ib"}, "rules out RDMA"),
        ("ib", {"UCX_TLS": "rc_x,sm"}, "rules out GPU memory"),
        ("nvlink", {"UCX_TLS": "tcp,cuda_copy"}, "rules out NVLink"),
        ("ib", {"UCX_NET_DEVICES": "eth0"}, "leaves no active RDMA port"),
        ("tcp", {"DASK_DISTRIBUTED__UCX__TCP": "1"}, "Dask ignores"),
        ("ib", {"UCX_TLS": "rc,cuda_copy", "UCX_NET_DEVICES": "mlx5_0:1"}, None),
        ("ib", {"UCX_TLS": "^tcp"}, None),
        ("tcp", {"UCX_TLS": "sm"}, None),
    ],
)
def test_site_variables(mode, variables, warning):
    warnings = plan([fabric_node(variables=variables)], mode=mode).warnings
    assert [warning in line for line in warnings] == [True] if warning else not warnings


def test_equal_warnings_fold_over_hosts():
    nodes = [node(number, disk=Disk("/scratch", "lustre", GIB)) for number in range(1, 200)]
    (warning,) = plan(nodes).warnings
    assert warning.startswith("n[1-199]: /scratch is on lustre, so spilling is slow")
