"""Which chunks count as begun when a step stops."""

import pytest
from dask._task_spec import Alias, Task, TaskRef

from daskslurm.resume.graphs import not_begun

# da.concatenate makes an alias of each chunk, and fusion leaves one after each fused task.
NODES = [
    Task("shared", abs, 1),
    Task("other", abs, TaskRef("shared")),
    Task("own", abs, 2),
    Alias("of own", "own"),
    Alias("of shared", "shared"),
    Alias("of persisted", "persisted"),
    Alias("of an alias", "of persisted"),
    Task("chunk", max, TaskRef("of own"), TaskRef("of shared"), TaskRef("of an alias")),
]
GRAPH = {node.key: node for node in NODES}


@pytest.mark.parametrize("started", ["chunk", "own", "of own"])
def test_a_chunk_has_begun_with_any_task_of_its_own(started):
    assert not_begun(GRAPH, ["chunk", "other"], {started}) == {"other"}


@pytest.mark.parametrize("started", ["shared", "of shared", "persisted", "of persisted", "of an alias"])
def test_a_chunk_has_not_begun_with_an_input_under_any_name(started):
    assert not_begun(GRAPH, ["chunk"], {started}) == {"chunk"}
