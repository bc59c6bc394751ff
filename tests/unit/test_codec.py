import dataclasses
import json
import math
from importlib import import_module

import msgspec
import pytest

from daskslurm import codec
from daskslurm.errors import Status
from daskslurm.plan.survey import Survey
from daskslurm.protocol import message
from daskslurm.protocol.spec import Spec
from daskslurm.rundir import records
from daskslurm.rundir.records import Failure, Outcome, Phase, Progress, Request
from daskslurm.settings.options import Settings
from daskslurm.settings.resolve import resolve

UNDECODABLE = b"caf\xe9".decode(errors="surrogateescape")


def through_json(value):
    return codec.load(type(value), json.loads(codec.dumps(value).encode()))


@pytest.mark.parametrize(
    "value",
    [
        Outcome(Status.DIED, "it died", math.inf, (Failure("n1", Phase.RUNNING, "it died", status=Status.DIED),)),
        Request("1", ("n1",), {}, (UNDECODABLE,), directory=UNDECODABLE, job_variables={UNDECODABLE: UNDECODABLE}),
        Settings(),
    ],
)
def test_a_value_comes_back_equal(value):
    assert through_json(value) == value


def test_resolved_settings_come_back_equal(home):
    given = {"memory_limit": "4GB", "grace": "0:01:00", "mem": 0, "setup": ["true"], "set": ["a=[1]"], "requeue": "no"}
    settings = resolve(given, {})
    assert through_json(settings) == settings


def test_unknown_fields_are_skipped_and_a_whole_float_is_an_int():
    progress = codec.load(Progress, {"phase": "running", "nodes": 2.0, "added_later": [1]})
    assert progress == Progress("running", 2) and type(progress.nodes) is int


@pytest.mark.parametrize("value", [[], {}, {"phase": None}, {"phase": "running", "nodes": "many"}, {UNDECODABLE: 1}])
def test_another_shape_is_a_value_error(value):
    with pytest.raises(ValueError):
        codec.load(Progress, value)


def test_msgspec_supports_every_annotation():
    for name in ("agent", "hellos", "launcher", "member", "roles", "submitter"):
        import_module(f"daskslurm.protocol.{name}")
    stored = filter(dataclasses.is_dataclass, vars(records).values())
    for kind in (*message._KINDS.values(), *stored, Settings, Spec, Survey):
        msgspec.json.Decoder(kind)
