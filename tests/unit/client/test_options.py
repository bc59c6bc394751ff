import inspect
import pydoc
import typing

import dask
import pytest

import daskslurm
from daskslurm.client import jobqueue_config
from daskslurm.client.options import ClusterOptions
from daskslurm.settings import other_names
from daskslurm.settings.options import OPTIONS

KEYWORDS = typing.get_type_hints(ClusterOptions)
REFUSED = {"join", "dry_run"}


def test_the_keywords_are_the_options_and_jobqueues_names_for_them():
    assert KEYWORDS.keys() == OPTIONS.keys() - REFUSED | other_names._SAME.keys()


def test_a_keywords_choices_are_its_options():
    literals = {
        name: typing.get_args(one)
        for name, hint in KEYWORDS.items()
        for one in typing.get_args(hint)
        if typing.get_origin(one) is typing.Literal
    }
    assert "mode" in literals and literals == {name: OPTIONS[name].kind.choices for name in literals}


def test_help_and_completion_show_every_option():
    shown = pydoc.render_doc(daskslurm.Cluster)
    assert KEYWORDS.keys() < inspect.signature(daskslurm.Cluster).parameters.keys()
    assert [name for name in OPTIONS.keys() - REFUSED if f"{name}: {OPTIONS[name].help}" not in shown] == []


def test_every_public_name_has_an_example():
    public = [getattr(daskslurm, name) for name in daskslurm.__all__]
    methods = [name for name in vars(daskslurm.Cluster) if not name.startswith("_")]
    public += filter(callable, (getattr(daskslurm.Cluster, name) for name in methods))
    assert [one.__name__ for one in public if "Example:" not in (one.__doc__ or "")] == []


def test_one_error_names_every_bad_keyword(home):
    with pytest.raises(daskslurm.DaskSlurmError, match="5 settings cannot be used") as raised:
        daskslurm.Cluster(n_workers=2, header_skip=["--mem"], mode="fast", memory="lots", queue="a", partition="b")
    assert all(name in str(raised.value) for name in ("n_workers", "header_skip", "'fast'", "'lots'", "queue and"))


@pytest.mark.parametrize(("section", "is_noted"), [({"cores": 4}, True), ({"walltime": "00:30:00"}, False)])
def test_a_jobqueue_section_that_is_not_read_is_noted(home, monkeypatch, capsys, section, is_noted):
    monkeypatch.setenv("PATH", "")
    jobqueue_config._note_once.cache_clear()
    with dask.config.set({"jobqueue.slurm": section}), pytest.raises(daskslurm.DaskSlurmError, match="sbatch"):
        daskslurm.Cluster()
    assert ("does not read jobqueue.slurm" in capsys.readouterr().err) == is_noted
