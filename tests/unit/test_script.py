"""What is read from the command's script."""

import pytest

from daskslurm.head import script


@pytest.mark.parametrize(
    ("source", "collections"),
    [
        ("import mine\nimport dask.dataframe as dd", ("dask.dataframe",)),
        ("from dask import bag, array", ("dask.array", "dask.bag")),
        ("from dask.dataframe.utils import assert_eq", ("dask.dataframe",)),
        ("import dask.arrays\ndef rarely(): import dask.bag", ()),
        ("from . import dask", ()),
        ("import dask.bag\nif", ()),
        ("import dask.bag\0", ()),
    ],
)
@pytest.mark.parametrize("command", [["python", "-O", "job.py", "other.py"], ["./job.py"]])
def test_collections(tmp_path, source, collections, command):
    (tmp_path / "job.py").write_text(source)
    assert script.collections(command, str(tmp_path)) == collections
