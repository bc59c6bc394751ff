"""Choose the links to measure for `doctor --bandwidth`."""

from collections.abc import Sequence

from daskslurm.plan import proof
from daskslurm.plan.findings import Measurement
from daskslurm.plan.model import NodePlan


def to_measure(nodes: Sequence[NodePlan]) -> list[Measurement]:
    """From each node's first worker, send host memory to the next node, and GPU memory also to its neighbour."""
    node_of = {worker.name: node.name for node in nodes for worker in node.workers}
    firsts = {node.workers[0].name for node in nodes}
    wanted = []
    for probe in proof.ring(nodes):
        if probe.worker in firsts and probe.peer:
            targets = [(probe.peer, False), *((peer, True) for peer in probe.gpu_peers)]
            for peer, device in targets:
                same_node = node_of[probe.worker] == node_of[peer]
                wanted.append(Measurement(probe.worker, peer, device, same_node))
    return wanted
