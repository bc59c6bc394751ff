import math

import pytest

from daskslurm.report import findings
from daskslurm.rundir.journal import NodeTotals, TaskTotals
from tests.unit.intervals import interval


def with_slow_node(ratio, compared=50):
    def node(ratio):
        return NodeTotals(400, 400, working=400, compared=compared, slowness=compared * math.log(ratio))

    total = interval()
    total.nodes = {"node01": node(1), "node02": node(ratio)}
    return total


@pytest.mark.parametrize(
    ("total", "kinds"),
    [
        (interval(), []),
        (interval(busy=0, lost={"no_tasks": 1}), ["unused"]),
        (interval(9, busy=0, lost={"no_tasks": 1}), []),
        (interval(busy=0.79, lost={"no_tasks": 0.21}), ["command"]),
        (interval(busy=0.81, lost={"no_tasks": 0.19}), []),
        (interval(busy=0.2, lost={"no_tasks": 0.3, "few_tasks": 0.5}), ["serial", "command"]),
        (interval(busy=0.5, lost={"stragglers": 0.5}, straggler="fit"), ["straggler"]),
        (interval(busy=0.1, lost={"scheduler": 0.9}, tasks={"inc": TaskTotals(10**5, 0, 80)}), ["small-tasks"]),
        (interval(busy=0.5, lost={"scheduler": 0.5}), []),  # Its tasks are long, so larger ones would not help.
        (interval(node={"working": 40}), ["waiting"]),
        (interval(node={"working": 40}, lost={"shuffling": 0.9}), ["transfer"]),
        (interval(busy=0.2, lost={"spilling": 0.4, "fetching": 0.6}), ["memory"]),
        (interval(lost={"spilling": 0.6, "fetching": 2}), []),  # Both ran beside the tasks.
        (interval(busy=0.5, lost={"restarts": 0.5}, memory_deaths=3), ["memory"]),
        (interval(busy=0.5, lost={"restarts": 0.5}), []),
        (interval(busy=0.5, lost={"fetching": 0.4}), ["transfer"]),
        (with_slow_node(4), ["slow-node"]),
        (with_slow_node(1.9), []),
        (with_slow_node(4, compared=2), []),
        (interval(node={"gpus": 200, "gpu_busy": 2}), ["gpu-idle"]),
        (interval(node={"gpus": 200, "gpu_busy": 60}), []),
        (interval(busy=0.1, node={"gpus": 200}, lost={"no_tasks": 0.9}), ["command"]),
        (interval(nodes=0), []),
    ],
)
def test_findings(total, kinds):
    found = findings.find(total, has_command=True)
    assert [one.kind for one in found] == kinds
    assert all(f"{one.share:.0%} of the workers' time" in one.text and one.fix for one in found)
