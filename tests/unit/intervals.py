"""Intervals of a journal, as a scheduler would send them."""

from daskslurm.rundir.journal import Interval, Losses, NodeTotals, TaskTotals


def interval(seconds=100, start=0, nodes=2, busy=1.0, lost=(), node=(), **fields):
    """Each node has 4 threads. `busy` and the values of `lost` are shares of all threads' time."""
    threads = 4 * seconds
    own = {"threads": threads, "busy": busy * threads, "cpu": busy * threads, "working": busy * threads} | dict(node)
    defaults = {
        "tasks": {"fit": TaskTotals(10 * nodes, 0, nodes * busy * threads, 2)} if busy else {},
        "nodes": {f"node{number:04}": NodeTotals(**own) for number in range(nodes)},
        "lost": Losses(**{name: share * threads * nodes for name, share in dict(lost).items()}),
    }
    return Interval(start, start + seconds, cores=nodes * threads, served=seconds, **defaults | fields)
