import socket
from types import SimpleNamespace

import pytest

from daskslurm.errors import DaskSlurmError
from daskslurm.node.interfaces import Interface, find_interfaces
from daskslurm.plan import network
from tests.unit.nodes import node


def pair(*shapes, routes=None):
    """Two nodes, from (name, address with {} for the node's number, kind, speed)."""
    nodes = []
    for number in (1, 2):
        interfaces = tuple(Interface(name, address.format(number), 24, *rest) for name, address, *rest in shapes)
        nodes.append(node(number, interfaces=interfaces, routes=routes or {}))
    return nodes


@pytest.mark.parametrize(
    ("shapes", "best"),
    [
        ([("eth0", "10.0.0.{}", "ethernet", 400000), ("odd0", "10.1.0.{}", "infiniband", 100000)], "odd0"),
        ([("eth0", "10.0.0.{}", "ethernet", 200000), ("net1", "10.1.0.{}", "slingshot", 200000)], "net1"),
        ([("ib0", "10.0.0.{}", "ethernet", 1000), ("ens1", "10.1.0.{}", "ethernet", 100000)], "ens1"),
        ([("eth0", "10.0.0.{}"), ("hsn0", "10.1.0.{}")], "hsn0"),
        ([("docker0", "172.17.0.{}", "ethernet", 10000), ("eth0", "10.0.0.{}")], "eth0"),
        ([("ib0", "169.254.0.{}", "infiniband"), ("eth0", "10.0.0.{}")], "eth0"),
        ([("ib0", "192.168.0.1", "infiniband"), ("eth0", "10.0.0.{}")], "eth0"),
    ],
)
def test_the_best_network(shapes, best):
    assert network.candidates(pair(*shapes), None)[0].head.name == best


def test_a_subnet_per_rack_follows_the_kernels_route():
    shapes = ("eth0", "10.0.0.{}"), ("ib0", "10.9.{}.1", "infiniband")
    best = network.candidates(pair(*shapes, routes={"10.9.1.1": "10.9.2.1"}), None)[0]
    assert [member.address for member in best.members.values()] == ["10.9.1.1", "10.9.2.1"]
    # Reached only by the default route, the head's fabric address is no fabric.
    assert str(network.candidates(pair(*shapes, routes={"10.9.1.1": "10.0.0.2"}), None)[0]) == "eth0 (10.0.0.0/24)"


def test_nodes_with_no_network_in_common_are_named():
    with pytest.raises(DaskSlurmError, match="no network joins n1 with all of n2"):
        network.candidates(pair(("eth0", "10.{}.0.1")), None)


def test_a_local_cluster_stays_on_loopback():
    (only,) = network.candidates([node()], None, local=True)
    assert only.head.address == network.published(node(), only, local=True).address == "127.0.0.1"


def test_link_type_and_speed_come_from_sysfs(tmp_path, monkeypatch):
    files = {"a": {"type": "32", "speed": "200000"}, "b": {"type": "1", "speed": "-1"}, "c": {"operstate": "down"}}
    for name, values in files.items():
        (tmp_path / name / "device").mkdir(parents=True)
        for file, value in values.items():
            (tmp_path / name / file).write_text(value)
    (tmp_path / "b/device/driver").symlink_to("../../drivers/cxi_ss1")
    address = SimpleNamespace(family=socket.AF_INET, address="10.0.0.1", netmask="255.255.0.0")
    monkeypatch.setattr("psutil.net_if_addrs", lambda: {name: [address] for name in files})
    found = [(one.name, one.prefix, one.kind, one.speed) for one in find_interfaces(tmp_path)]
    assert found == [("a", 16, "infiniband", 200000), ("b", 16, "slingshot", 0)]
