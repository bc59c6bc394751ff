"""Requests to the head, and its optional work. Neither may end a cluster by accident."""

import math

import pytest

from daskslurm import codec
from daskslurm.head import actions, events, fabric, usage
from daskslurm.node.counters import LINK, Change, Comparison
from daskslurm.process import optional
from daskslurm.protocol import hellos
from daskslurm.protocol.agent import Stopped
from daskslurm.protocol.member import JobStopped
from daskslurm.rundir.records import ScaleRequest, Size
from daskslurm.settings.options import Settings
from tests.unit.head.test_head import play, post

SETTINGS = codec.plain(Settings())


def visit(number, kind, **fields):
    return post(events.Requested(number, kind(run="", **fields)))


@pytest.mark.parametrize(
    "scaling",
    [
        *(
            ScaleRequest(Size(*size), None, SETTINGS)
            for size in [(-1, 1), (3, 2), (1.5, 2), (math.nan, 1), (0, math.inf)]
        ),
        *(ScaleRequest(Size(0, 1, False, idle), None, SETTINGS) for idle in (-1, math.nan)),
        *(
            ScaleRequest(Size(4, 4), "big", SETTINGS | changes)
            for changes in [{"nodes": "0"}, {"nodes": 2}, {"set": []}, {"worker_option": {"resources": 3}}]
        ),
    ],
)
def test_a_malformed_scale_request_is_refused(scaling):
    world, result, outcome = play([(10, visit(0, hellos.Scale, scaling=scaling))])
    (answered,) = world.actions(actions.AnswerRequest)
    assert result == (0, "") and outcome.reason == "the command succeeded"
    assert answered.answer.refusal and not world.actions(actions.TellSubmitter)


def test_an_error_in_the_figures_costs_only_the_figures(monkeypatch):
    monkeypatch.setattr(optional, "_reported", set())
    monkeypatch.setattr(usage, "figures", lambda *_: 1 / 0)
    world, result, outcome = play([(10, visit(0, hellos.Status))])
    assert result == (0, "") and outcome.reason == "the command succeeded" and world.actions(actions.AnswerRequest)
    assert "summing up the job failed (ZeroDivisionError" in world.log


def test_an_error_in_the_figures_does_not_hide_a_failed_fabric_check(monkeypatch):
    monkeypatch.setattr(usage, "figures", lambda *_: 1 / 0)
    monkeypatch.setattr(fabric, "of_cluster", lambda _: fabric.Fabric([], ["symbol_error +5"], ["n2"], {}))
    assert play([], fabric_check="fail")[1] == (74, "n2")


HOLDS = [(10, visit(0, hellos.Hold, process="owner")), (11, visit(1, hellos.Hold, process="other"))]
RELEASE = visit(2, hellos.Release, process="owner")


@pytest.mark.parametrize(
    ("script", "ends_at"),
    [
        ([HOLDS[0], (20, RELEASE)], 20),
        ([(10, visit(0, hellos.Hold, process="owner", releases=True)), (20, post(events.HoldEnded(0)))], 20),
        ([*HOLDS, (20, RELEASE), (30, post(events.HoldEnded(1)))], 30),
        ([*HOLDS, (20, post(events.HoldEnded(1))), (30, RELEASE)], 30),
        ([*HOLDS, (20, post(events.HoldEnded(0))), (30, post(events.HoldEnded(1)))], None),
        (
            [(10, visit(1, hellos.Hold, process="other", keep=True)), (15, post(events.HoldEnded(1))), (20, RELEASE)],
            None,
        ),
    ],
)
def test_a_cluster_ends_when_its_owner_and_its_last_holder_have_gone(script, ends_at):
    world, _, outcome = play(script)
    if ends_at:
        assert "last user" in outcome.reason and world.times(actions.StopCommand) == [ends_at]
    else:
        assert outcome.reason == "the command succeeded"


@pytest.mark.parametrize("noisy", ["first", "further"])
def test_the_fabric_is_not_called_quiet_beside_an_alarm(noisy):
    changes = (Change("mlx5_0:1", "symbol_error", LINK, 5),) if noisy == "first" else ()
    alarms = ("n2 mlx5_0 port 1 symbol_error +5",) if noisy == "further" else ()
    left = JobStopped(None, {"checked": True, "compared": 3, "changes": []}, alarms)
    own = fabric.judge(["n1"], {"n1": Stopped(Comparison(3, changes))}, "warn", alarms_elsewhere=bool(alarms))
    lines = "\n".join(fabric.with_jobs(own, {"2": left}).lines)
    assert "symbol_error +5" in lines and "quiet" not in lines
