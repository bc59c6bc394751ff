import pytest

from daskslurm.node.rdma import Port
from daskslurm.node.software import Ucx
from daskslurm.node.spill import Disk
from daskslurm.plan.model import Refusal
from tests.unit.nodes import GIB, PLAIN, RAPIDS, fabric_node, gpus, node, plan

MANAGEMENT = Port("mlx5_9:1", "ACTIVE", 25, "Ethernet")
RAILS = tuple(Port(f"mlx5_{index}:1", "ACTIVE", 200, "InfiniBand") for index in range(4))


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
        ([fabric_node(ucx=Ucx("/opt/ucx/lib", "1.20.0", ("ib",)))], {}, "tcp", "built without CUDA"),
        ([fabric_node(1), fabric_node(2, ports=(MANAGEMENT,))], {}, "tcp", "n2: RoCE at 25 Gb/s"),
        ([fabric_node(ports=(MANAGEMENT, *RAILS))], {}, "ib", "can do RDMA"),
        ([fabric_node(ports=(MANAGEMENT, *RAILS))], {"env": {"UCX_NET_DEVICES": "mlx5_9:1"}}, "tcp", "RoCE at 25"),
        ([fabric_node(ports=(Port("mlx5_0:1", "ACTIVE", 100, "Ethernet"),))], {}, "ib", "can do RDMA"),
        ([fabric_node(ports=(MANAGEMENT,))], {"mode": "ib"}, "ib", ""),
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
        assert role.env["UCX_MEMTYPE_CACHE"] == "n"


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
        ("ib", {"UCXPY_PROGRESS_MODE": "blocking"}, None),
        ("ib", {"UCXPY_PROGRESS_MODE": "polling"}, "spin"),
    ],
)
def test_site_variables(mode, variables, warning):
    warnings = plan([fabric_node(variables=variables)], mode=mode).warnings
    assert [warning in line for line in warnings] == [True] if warning else not warnings


@pytest.mark.parametrize(
    ("devices", "warning"),
    [
        ("mlx5_0:1,mlx5_1:1", None),
        ("mlx5_0,mlx5_1", None),
        ("^mlx5_9:1,mlx5_3:1", None),
        ("all", None),
        ("mlx5_0:1", "puts all 4 GPUs on one port; add those of mlx5_1:1, mlx5_2:1, mlx5_3:1 that"),
    ],
)
def test_a_list_of_compute_rails_is_no_fault(devices, warning):
    warnings = plan(
        [fabric_node(ports=(*RAILS, MANAGEMENT), variables={"UCX_NET_DEVICES": devices})], mode="ib"
    ).warnings
    assert [warning in line for line in warnings] == [True] if warning else not warnings


@pytest.mark.parametrize("option", ["env", "worker_env"])
def test_the_users_library_path_keeps_the_chosen_ucx_first(option):
    made = plan([fabric_node()], mode="ib", **{option: {"LD_LIBRARY_PATH": "/mine"}})
    assert made.head.worker_role.env["LD_LIBRARY_PATH"] == "/opt/ucx/lib:/mine"


@pytest.mark.parametrize("libraries", ["/usr/lib64", "/usr/lib", "/lib/aarch64-linux-gnu"])
def test_a_distributions_ucx_does_not_hide_the_sites_libraries(libraries):
    ucx = Ucx(libraries, "1.20.0", ("cuda", "ib"))
    env = plan([fabric_node(ucx=ucx, variables={"LD_LIBRARY_PATH": "/site"})], mode="ib").head.worker_role.env
    assert "LD_LIBRARY_PATH" not in env and env["RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY"] == "true"


def test_equal_warnings_fold_over_hosts():
    nodes = [node(number, disk=Disk("/scratch", "lustre", GIB)) for number in range(1, 200)]
    (warning,) = plan(nodes).warnings
    assert warning.startswith("n[1-199]: /scratch is on lustre, so spilling is slow")


@pytest.mark.parametrize(
    ("packages", "env", "progress"),
    [
        ({}, {}, "thread"),
        ({"raft_dask": "1"}, {}, "blocking"),
        ({"raft_dask": "1"}, {"UCXPY_PROGRESS_MODE": "thread"}, "thread"),
    ],
)
def test_cuml_and_cugraph_get_no_progress_thread(packages, env, progress):
    part = plan([fabric_node(versions=RAPIDS | packages)], mode="ib", env=env).head
    assert part.worker_role.env["UCXPY_PROGRESS_MODE"] == progress and bool(part.notes) == (progress == "blocking")
