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
@pytest.mark.parametrize(
    "command", [["python", "-O", "job.py", "other.py"], ["./job.py"], ["python", "job.py", "-c", "a"]]
)
def test_collections(tmp_path, source, collections, command):
    (tmp_path / "job.py").write_text(source)
    assert script.scan(command, str(tmp_path)).collections == collections


@pytest.mark.parametrize(
    ("source", "call"),
    [
        ("import distributed\nc = distributed.Client(n_workers=8)", "job.py, line 2, passes n_workers to Client"),
        ("import setup", "setup.py, line 1, passes processes to Client"),
        ("Client(timeout=5); Client(address, n_workers=8); LocalCluster(n_workers=8)", ""),
    ],
)
def test_a_client_that_would_start_its_own_cluster(tmp_path, source, call):
    (tmp_path / "job.py").write_text(source)
    (tmp_path / "setup.py").write_text("def start(): return Client(processes=False)")
    assert script.scan(["python", "job.py"], str(tmp_path)).local_client == call


@pytest.mark.parametrize(
    ("source", "statements"),
    [
        (
            '"""Doc."""\nimport os, numpy as np\nfrom dask import array\nx = 1',
            "import os, numpy as np\nfrom dask import array",
        ),
        ("import os\nos.environ['OMP_NUM_THREADS'] = '4'\nimport numpy", "import os"),
        ("import dask\nimport os, mine\nimport numpy", "import dask"),
        ("from . import dask", ""),
    ],
)
def test_only_the_first_imports_of_known_libraries_run_early(tmp_path, source, statements):
    (tmp_path / "job.py").write_text(source)
    assert script.scan(["python", "job.py"], str(tmp_path)).first_imports == statements
