"""Node facts, made up for tables."""

from dataclasses import replace

from daskslurm.node.facts import NodeFacts
from daskslurm.node.gpus import Gpu
from daskslurm.node.interfaces import Interface
from daskslurm.node.rdma import Port
from daskslurm.node.software import Ucx
from daskslurm.node.spill import Disk
from daskslurm.plan import build, network
from daskslurm.settings.options import Settings

GIB = 2**30
PLAIN = {"python": "3.11.2", "dask": "1", "distributed": "1", "daskslurm": "1"}
RAPIDS = PLAIN | {"dask_cuda": "1", "distributed_ucxx": "1", "rmm": "1"}


def gpus(count, memory=80 * GIB, **details):
    return tuple(Gpu(str(index), f"GPU-{index}", "Model", memory, **details) for index in range(count))


def node(number=1, **changes):
    interfaces = (Interface("eth0", f"10.0.0.{number}", 24),)
    plain = NodeFacts(f"n{number}", 16, 64 * GIB, interfaces=interfaces, versions=PLAIN, disk=Disk("/tmp", "ext4", GIB))
    return replace(plain, **changes)


def fabric_node(number=1, **changes):
    ports, ucx = (Port("mlx5_0:1", "ACTIVE", 200, "InfiniBand"),), Ucx("/opt/ucx/lib", "1.20.0", ("cuda", "ib"))
    return replace(node(number, gpus=gpus(4), ports=ports, ucx=ucx, versions=RAPIDS), **changes)


def plan(nodes, **options):
    settings = Settings(**options)
    return build.make_plan(nodes, network.candidates(nodes, settings.interface)[0], settings)
