"""Choose the workers' network, and the address that login nodes are given."""

import fnmatch
import ipaddress
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from daskslurm import text
from daskslurm.errors import DaskSlurmError
from daskslurm.node.facts import NodeFacts
from daskslurm.node.interfaces import Interface
from daskslurm.plan.model import Refusal, for_each

LOOPBACK = Interface("lo", "127.0.0.1", 8, "loopback")
COMMON_NETWORK = "start the cluster with an --interface that all of its jobs have, and check firewalls between them"
_FABRICS = ("infiniband", "slingshot")
_FABRIC_NAMES = ("ib", "hsn", "opa", "hfi", "ipogif", "roce", "rdma")


@dataclass(frozen=True)
class Network:
    members: dict[str, Interface]  # by node, the head first
    scheduler: Interface | None = None  # in a job that joins a cluster

    @property
    def head(self) -> Interface:
        return next(iter(self.members.values()))

    @property
    def rank(self) -> tuple[bool, int, bool]:
        """A network is as good as its worst member."""
        return min(map(_rank, self.members.values()))

    def __str__(self) -> str:
        names = sorted({interface.name for interface in self.members.values()})
        subnets = {interface.subnet for interface in self.members.values()}
        where = str(self.head.subnet) if len(subnets) == 1 else f"{len(subnets)} routed subnets"
        return f"{', '.join(text.few(names, 3))} ({where})"


def _rank(interface: Interface) -> tuple[bool, int, bool]:
    return interface.kind in _FABRICS, interface.speed, interface.name.startswith(_FABRIC_NAMES)


def _matches(interface: Interface, wanted: str) -> bool:
    try:
        return ipaddress.ip_address(interface.address) in ipaddress.ip_network(wanted, strict=False)
    except ValueError:
        return fnmatch.fnmatchcase(interface.name, wanted)


def _usable(nodes: Sequence[NodeFacts]) -> dict[str, list[Interface]]:
    holders = Counter(address for node in nodes for address in {one.address for one in node.interfaces})
    return {
        node.name: [one for one in node.interfaces if one.leads_out and holders[one.address] == 1] for node in nodes
    }


def candidates(nodes: Sequence[NodeFacts], wanted: str | None, local: bool = False) -> list[Network]:
    """Return the networks that seem to span all nodes, best first. Only a connection can show that one works."""
    head = nodes[0]
    usable = _usable(nodes)
    if len(nodes) == 1 and not wanted and (local or not usable[head.name]):
        return [Network({head.name: LOOPBACK})]

    def choices(node: NodeFacts) -> list[Interface]:
        pool = node.interfaces if wanted and len(nodes) == 1 else usable[node.name]
        if chosen := [one for one in pool if not wanted or _matches(one, wanted)]:
            return chosen
        if not usable[node.name] and len(nodes) > 1:
            raise DaskSlurmError("no interface has an IPv4 address of its own", "exclude these nodes")
        present = ", ".join(f"{one.name} ({one.subnet})" for one in usable[node.name] or node.interfaces)
        cause = f"no interface {wanted} with an address; these nodes have {present}"
        raise DaskSlurmError(cause, "leave out --interface, or pass one of those names or subnets")

    options = for_each(nodes, choices)
    attempts = {anchor: _members(anchor, nodes[1:], options, bool(wanted)) for anchor in options[head.name]}
    networks = [Network({head.name: anchor, **found}) for anchor, (found, missing) in attempts.items() if not missing]
    if not networks:
        fewest = min((missing for _, missing in attempts.values()), key=len)
        fix = "run `daskslurm doctor` to see each node's interfaces, and exclude the odd ones"
        if len(fewest) == len(nodes) - 1 > 1 and _share_a_subnet([options[name] for name in fewest]):
            raise Refusal({head.name: DaskSlurmError(f"it is not on the network of {text.hosts(fewest)}", fix)})
        cause = f"no network joins {head.name} with all of {text.hosts(fewest)}"
        raise Refusal(dict.fromkeys(sorted(fewest), DaskSlurmError(cause, fix)))
    # Where all else ties, take the network that needs no router.
    return sorted(networks, key=lambda one: (one.rank, -len({i.subnet for i in one.members.values()})), reverse=True)


def towards_cluster(nodes: Sequence[NodeFacts], ends: Sequence[Interface], wanted: str | None) -> list[Network]:
    """Return the networks on which a joining job's nodes seem to reach one of the scheduler's interfaces, `ends`."""
    usable = {
        name: [one for one in pool if not wanted or _matches(one, wanted)] for name, pool in _usable(nodes).items()
    }
    attempts = {end: _members(end, nodes, usable, bool(wanted)) for end in ends}
    networks = [Network(found, end) for end, (found, missing) in attempts.items() if not missing]
    if not networks:
        cause = f"it is not on the cluster's network, {' or '.join(f'{end.name} ({end.subnet})' for end in ends)}"
        error = DaskSlurmError(cause, COMMON_NETWORK)
        fewest = min((missing for _, missing in attempts.values()), key=len)
        raise Refusal(dict.fromkeys(sorted(fewest), error))
    # A default route leads to every interface, so the networks that need no router come first.
    return sorted(
        networks,
        key=lambda one: (bool(one.scheduler and one.scheduler.subnet == one.head.subnet), one.rank),
        reverse=True,
    )


def left_out(nodes: Sequence[NodeFacts], chosen: Network, scheduler: str) -> list[str]:
    """Return a warning if a job that joins has a faster network than the one to the scheduler."""
    faster = [{one.name for one in pool if _rank(one) > chosen.rank} for pool in _usable(nodes).values()]
    if not (names := set.intersection(*faster)):
        return []
    fix = "a small first job with --workers-per-node 0 on such a node would use it"
    return [f"workers use {chosen.head.name} and not the faster {min(names)}, for the scheduler on {scheduler}; {fix}"]


def _share_a_subnet(pools: list[list[Interface]]) -> bool:
    return bool(set.intersection(*({one.subnet for one in pool} for pool in pools)))


def _members(
    anchor: Interface, nodes: Sequence[NodeFacts], options: dict[str, list[Interface]], forced: bool
) -> tuple[dict[str, Interface], set[str]]:
    """Return each node's interface on the network of `anchor`, and the nodes that have none."""
    found = {node.name: one for node in nodes if (one := _interface_towards(anchor, node, options[node.name], forced))}
    return found, {node.name for node in nodes} - found.keys()


def _interface_towards(anchor: Interface, node: NodeFacts, options: list[Interface], forced: bool) -> Interface | None:
    """Return the node's interface on the network on which the head has `anchor`."""
    neighbours = [one for one in options if ipaddress.IPv4Address(one.address) in anchor.subnet]
    routed = [one for one in options if one.address == node.routes.get(anchor.address)]
    if neighbours:
        return max(neighbours, key=lambda one: (_rank(one), one in routed, one.name == anchor.name))
    if routed:
        return routed[0]
    return max(options, key=_rank, default=None) if forced else None


def published(head: NodeFacts, network: Network, local: bool, wanted: str | None = None) -> Interface:
    """Return the interface that login nodes most likely reach: the host name's, or else one off the fast network."""
    if local:
        return network.head
    if wanted:
        if chosen := [one for one in head.interfaces if _matches(one, wanted)]:
            return chosen[0]
        present = ", ".join(f"{one.name} ({one.subnet})" for one in head.interfaces)
        cause = f"no interface {wanted} with an address; this node has {present}"
        raise DaskSlurmError(cause, "leave out --public-interface, or pass one of those names or subnets")
    outward = [one for one in head.interfaces if one.leads_out]
    named = [one for one in outward if one.address in head.name_addresses]
    ordinary = [one for one in outward if one.kind not in _FABRICS and not one.name.startswith(_FABRIC_NAMES)]
    return (named or ordinary or [network.head])[0]


def passed_over(nodes: Sequence[NodeFacts], chosen: Network, wanted: str | None) -> list[str]:
    """Return a warning if a faster network goes unused because some nodes are not on it."""
    usable = _usable(nodes)
    having = {name for name, pool in usable.items() if any(_rank(one) > chosen.rank for one in pool)}
    if wanted or len(nodes) == 1 or len(having) in (0, len(nodes)):
        return []
    names = {one.name for name in having for one in usable[name] if _rank(one) > chosen.rank}
    if names <= {member.name for member in chosen.members.values()}:
        return []
    return [f"using a slower network, as {text.hosts(usable.keys() - having)} cannot join {min(names)}"]
