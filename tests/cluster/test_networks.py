"""Choosing the network on real interfaces and routes."""

import time

import pytest

from tests.lab.hosts import wait_until
from tests.lab.user import found

pytestmark = pytest.mark.slurm


def addresses(log):
    return sorted(worker["address"].split("//")[1].split(":")[0] for worker in found(log)["workers"].values())


def test_a_routed_fabric_with_other_names_and_decoys(alter, user):
    rename = "ip link set {0} down; ip link set {0} name {1}; ip link set {1} up"
    alter("node02", rename.format("ib0", "ibp3s0"), rename.format("ibp3s0", "ib0"))
    move = "ip address flush dev ibp3s0; ip address add {}/24 dev ibp3s0"
    alter("node02", move.format("10.78.2.2") + "; ip route add 10.78.0.0/24 dev ibp3s0", move.format("10.78.0.2"))
    alter("node01", "ip route add 10.78.2.0/24 dev ib0", "ip route del 10.78.2.0/24")
    for node in ("node01", "node02"):
        decoy = "ip link add ib9 type veth peer name docker0; ip link set ib9 up; ip link set docker0 up"
        decoy += f"; ip address add 192.168.9.1/24 dev ib9; ip address add 172.17.0.{node[-1]}/16 dev docker0"
        alter(node, decoy, "ip link delete ib9")
    log = user.up("-N2", "-- python describe.py").wait()
    assert addresses(log) == ["10.78.0.1", "10.78.2.2"] and "ib0, ibp3s0 (2 routed subnets)" in log


def test_a_fabric_that_drops_packets_is_passed_over_with_a_warning(firewall, user):
    firewall("node02", "iifname ib0 drop")
    log = user.up("-N2", "-- python describe.py").wait()
    assert addresses(log) == ["10.77.0.1", "10.77.0.2"]
    assert "warning: using a slower network, as node02: cannot reach node01 over ib0" in log


def test_the_only_network_may_be_slow_to_answer(alter, user):
    """Linux takes 8 s to replace an outdated hardware address, as after a node's adapter was exchanged."""
    user.lab["node01"].shell("ip neigh flush dev ib0")  # Its own probe of node02 would correct the address.
    alter("node02", "ip neigh replace 10.78.0.1 lladdr 02:00:00:00:00:01 nud stale dev ib0", "ip neigh flush dev ib0")
    assert "2 workers on 2 nodes, tcp on ib0" in user.up("-w node[01-02]", "--interface ib0 -- true").wait()


def test_the_only_network_may_answer_nothing_for_some_seconds(alter, user):
    """After 3 s without an answer to ARP, Linux says that there is no route to the host."""
    user.lab["node02"].shell("ip neigh flush dev ib0")
    alter("node01", "ip link set ib0 arp off", "ip link set ib0 arp on")
    job = user.up("-w node[01-02]", "--interface ib0 -- true")
    wait_until(lambda: user.lab["node02"].root("ip", "neigh", "show", "10.78.0.1"), "node02 to ask for node01")
    time.sleep(5)
    user.lab["node01"].shell("ip link set ib0 arp on")
    assert "2 workers on 2 nodes, tcp on ib0" in job.wait()


def test_a_firewall_that_prohibits_the_only_network_is_not_taken_for_silence(firewall, user):
    firewall("node01", "iifname ib0 reject with icmp type host-prohibited")
    assert "connection refused or broken" in user.up("-w node[01-02]", "--interface ib0 -- true").wait(69)


def test_a_node_off_the_fabric_is_named(alter, user):
    alter("node02", "ip link set ib0 down", "ip link set ib0 up")
    assert "using a slower network, as node02 cannot join ib0" in user.run("salloc -N3 daskslurm up --dry-run")


def test_a_host_name_on_loopback_is_not_published(alter, user):
    hosts = user.write("hosts", "127.0.1.1 node01\n127.0.0.1 localhost\n10.77.0.250 login\n10.77.0.2 node02\n")
    alter("node01", f"mount --bind {hosts} /etc/hosts", "umount /etc/hosts")
    output = user.run("salloc -N2 daskslurm up --dry-run")
    assert "listens tcp+daskslurm://10.77.0.1, tcp+daskslurm://10.78.0.1" in output


@pytest.mark.parametrize("wanted", [pytest.param("eth0", marks=pytest.mark.long), "e*", "10.77.0.0/16"])
@pytest.mark.concurrent
def test_the_interface_can_be_named(user, wanted):
    assert "network eth0 (10.77.0.0/24)" in user.run(
        ["salloc", "-N2", "daskslurm", "up", "--dry-run", "--interface", wanted]
    )
