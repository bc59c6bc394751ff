"""What is read from the command's script."""

import sys

import pytest

from daskslurm.supervise import script


def read(directory, source, command=(sys.executable, "job.py")):
    (directory / "job.py").write_text(source)
    return script.read(command, str(directory), None)


@pytest.mark.parametrize(
    ("source", "opening"),
    [
        (
            '"""Text."""\nimport os\nfrom distributed import Client\nClient()',
            "import os\nfrom distributed import Client",
        ),
        ("import dask, daskslurm\nimport mine\nimport numpy", "import dask, daskslurm"),
        ("import os\nos.environ['OMP_NUM_THREADS'] = '3'\nimport numpy", ""),
        ("import dask, mine", ""),
        ("from . import dask", ""),
        ("import dask\nfrom inspect import stack", ""),
        ("import dask\nif", ""),
        ("import dask\0", ""),
        ("", ""),
    ],
)
def test_only_imports_that_nothing_can_have_influenced_run_ahead(tmp_path, source, opening):
    assert read(tmp_path, source).opening == opening


@pytest.mark.parametrize(
    ("neighbour", "ahead"), [("yaml.py", False), ("dask/__init__.py", False), ("mine.py", True), ("html/a.html", True)]
)
def test_a_neighbour_that_shadows_a_module_rules_it_out(tmp_path, neighbour, ahead):
    (tmp_path / neighbour).parent.mkdir(exist_ok=True)
    (tmp_path / neighbour).touch()
    assert bool(read(tmp_path, "import dask").opening) == ahead


@pytest.mark.parametrize(
    ("command", "position"),
    [
        ([sys.executable, "job.py", "other.py"], 1),
        ([sys.executable, "-u", "job.py"], 2),
        ([sys.executable, "-O", "job.py"], 0),
        ([sys.executable, "-m", "cProfile", "job.py"], 0),
        (["env", "job.py"], 0),
        (["./job.py"], 0),
    ],
)
def test_only_a_plain_run_of_a_script_starts_ahead(tmp_path, command, position):
    shown = read(tmp_path, "import dask.array", command)
    assert (shown.position, bool(shown.opening), shown.collections) == (position, bool(position), ("dask.array",))


def test_another_environment_of_the_same_interpreter_does_not_start_ahead(tmp_path):
    (tmp_path / "python").symlink_to(sys.executable)
    assert not read(tmp_path, "import dask", [str(tmp_path / "python"), "job.py"]).opening


@pytest.mark.parametrize(
    ("source", "collections"),
    [
        ("import mine\nimport dask.dataframe as dd", ("dask.dataframe",)),
        ("from dask import bag, array", ("dask.array", "dask.bag")),
        ("from dask.dataframe.utils import assert_eq", ("dask.dataframe",)),
        ("import dask.arrays\ndef rarely(): import dask.bag", ()),
    ],
)
def test_collections(tmp_path, source, collections):
    assert read(tmp_path, source).collections == collections
