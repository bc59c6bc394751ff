"""What `doctor` flags."""

import pytest

from daskslurm.doctor import diagnosis
from tests.unit.nodes import RAPIDS, fabric_node, gpus


@pytest.mark.parametrize(
    ("change", "line"),
    [
        ({"gpus": gpus(3)}, "n2: GPUs: 3 x Model (80 GiB), where others have 4 x Model (80 GiB)"),
        ({"versions": RAPIDS | {"dask": "2"}}, "n2: versions: dask 2, where others have dask 1"),
    ],
)
def test_the_odd_node_is_named_with_what_differs(change, line):
    assert diagnosis.oddities([fabric_node(1), fabric_node(2, **change), fabric_node(3)]) == [line]


def test_uneven_shares_of_cpus_and_memory_are_not_odd():
    assert diagnosis.oddities([fabric_node(1), fabric_node(2, cpus=1, memory=2**30)]) == []
