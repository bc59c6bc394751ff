"""The head's decisions, as tables."""

import signal

import pytest

from daskslurm.head import actions, events
from daskslurm.node.interfaces import Interface
from daskslurm.plan.findings import Finding
from daskslurm.protocol import agent, roles
from daskslurm.protocol.hellos import Down
from daskslurm.protocol.launcher import TasksEnded
from daskslurm.protocol.message import VERSION, Unknown
from daskslurm.report.failures import rank
from daskslurm.slurm.step import TaskEnd
from tests.unit.head.simulation import World
from tests.unit.nodes import fabric_node, node

FOR_GOOD = 10**6


def post(event):
    return lambda world: world.post(event)


def says(name, message):
    return lambda world: world.agents[name].say(message)


def outage(name, seconds=FOR_GOOD):
    return lambda world: world.outage(name, seconds)


def command_ends(code):
    return lambda world: world.end_command(code)


def close_workers(world):
    for planned in world.state.planned():
        for worker in planned.workers:
            world.agents[planned.name].say(roles.WorkerClosed(worker.name))


def play(script, world=None, **options):
    world = world or World(**options)
    for time, happening in script:
        world.at(time, lambda happening=happening: happening(world))
    outcome = world.run()
    return world, (outcome.status, " ".join(rank(outcome.failures)[0].hosts) if outcome.failures else ""), outcome


TERM = post(events.Signalled(signal.SIGTERM))
CHILD_TERMINATED = agent.NodeFailed("the scheduler was killed by SIGTERM", "", 70, terminated=True)
STARVING, FED = says("n1", roles.NoWorkers(True)), says("n1", roles.NoWorkers(False))
ALL_CLOSE = [(10, close_workers)]


@pytest.mark.parametrize(
    ("script", "options", "status", "blamed", "reason"),
    [
        ([], {}, 0, "", "the command succeeded"),
        ([(10, command_ends(3))], {}, 3, "n1", "exited with status 3"),
        ([(10, post(events.Requested(0, Down(run=""))))], {}, 0, "", "stopped by"),
        ([(10, command_ends(3)), (10.1, post(events.Requested(0, Down(run=""))))], {}, 3, "n1", "status 3"),
        ([(10, post(events.LauncherDied()))], {}, 70, "n1", "the launcher died"),
        # Signals
        ([(10, TERM)], {}, 143, "", "cancelled"),
        ([(10, post(events.Signalled(signal.SIGINT)))], {}, 130, "", "interrupted"),
        ([(10, says("n1", CHILD_TERMINATED)), (10.2, TERM)], {}, 143, "", "cancelled"),
        ([(10, says("n1", CHILD_TERMINATED))], {}, 70, "n1", "SIGTERM"),
        ([(10, TERM), (10, says("n2", agent.NodeFailed("broke", "", 70)))], {}, 143, "", "cancelled"),
        ([(10, says("n2", agent.NodeFailed("broke", "", 70))), (10.2, TERM)], {}, 70, "n2", "broke"),
        ([(10, says("n2", agent.AgentSignalled(signal.SIGTERM)))], {}, 70, "n2", "the rest of the job was not"),
        ([(10, says("n2", agent.AgentSignalled(signal.SIGTERM))), (11.5, TERM)], {}, 143, "", "cancelled"),
        # Silence
        ([(10, outage("n2", 29))], {}, 0, "", "succeeded"),
        ([(10, outage("n2"))], {}, 70, "n2", "silent for 30 s"),
        ([(10, lambda world: setattr(world.agents["n2"], "network_cut", True))], {}, 70, "n2", "silent on eth0"),
        ([(10, outage("n2")), (16, outage("n3"))], {}, 70, "n1", "cut off"),
        ([(10, outage("n2")), (16, outage("n3"))], {"min_nodes": 2}, 70, "n1", "cut off"),
        ([(10, outage("n2")), (10, outage("n3"))], {"min_nodes": 1}, 0, "", "succeeded"),
        ([(10, outage("n2")), (60, outage("n3"))], {"min_nodes": 2}, 70, "n3", "cut off"),
        ([(10, outage("n2")), (22, outage("n3", 28))], {"min_nodes": 2}, 0, "", "succeeded"),
        (
            [(10, outage("n2")), (11, post(events.LauncherMessage(TasksEnded(("n2",), TaskEnd("Killed")))))],
            {},
            70,
            "n2",
            "died (Killed)",
        ),
        # Once the work is done, a node's loss takes nothing away.
        ([(10, command_ends(0)), (10, post(events.AgentDisconnected("n3")))], {"min_nodes": 2}, 0, "", "succeeded"),
        ([(10, post(events.CommandEnded(0))), (10, post(events.AgentDisconnected("n3")))], {}, 0, "", "succeeded"),
        # No workers
        ([(10, STARVING), (90, FED)], {}, 0, "", "succeeded"),
        ([*ALL_CLOSE, (10, STARVING)], {}, 70, "n1", "no worker is left"),
        (ALL_CLOSE, {}, 0, "", "succeeded"),
        ([(10, STARVING)], {"start_timeout": 60}, 70, "n1", "no worker has come back within 60 s"),
        # Two releases
        ([(10, says("n2", Unknown("new")))], {}, 69, "n2", "another release"),
        ([(0, lambda world: world.agents["n3"].join(protocol=1))], {}, 69, "n3", "another release"),
        ([(0, post(events.LauncherLinked(VERSION + 1)))], {}, 69, "n1", "the launcher runs another release"),
    ],
)
def test_endings(script, options, status, blamed, reason):
    _, result, outcome = play(script, **options)
    assert result == (status, blamed) and reason in outcome.reason


@pytest.mark.parametrize(
    ("view", "answers", "time", "status", "reason"),
    [
        ({"state": "TIMEOUT"}, True, 10, 124, "the time limit was reached"),
        ({"preempted": True, "state": "PREEMPTED"}, True, 10, 143, "pre-empted"),
        ({"preempted": True}, True, 10, 0, "the command succeeded"),
        ({}, False, 10, 143, "cancelled"),
        ({}, False, 200, 124, "the time limit was reached"),
    ],
)
def test_slurm_tells_why_sigterm_came(view, answers, time, status, reason):
    world = World(limit=200, command_takes=250)
    world.view, world.slurm_answers = view, answers
    outcome = play([(time, TERM)], world)[2]
    assert (outcome.status, outcome.reason) == (status, reason)


def limit_becomes(seconds):
    return lambda world: setattr(world, "limit", seconds)


@pytest.mark.parametrize(
    ("limit", "script", "changes"),
    [
        (3600, [], []),
        (500, [], [(True, 380, 381)]),
        (60, [], [(True, 30, 31)]),
        (500, [(370, limit_becomes(3600))], []),
        (500, [(400, limit_becomes(3600))], [(True, 380, 381), (False, 400, 416)]),
        (3600, [(91, limit_becomes(180))], [(True, 91, 151)]),
        (None, [(91, limit_becomes(180))], [(True, 91, 151)]),
        (3600, [(10, post(events.Signalled(signal.SIGUSR1)))], [(True, 10, 11)]),
    ],
)
def test_when_ending_changes(limit, script, changes):
    world, _, _ = play(script, limit=limit, command_takes=450)
    seen = zip(world.actions(actions.SetEnding), world.times(actions.SetEnding), changes, strict=True)
    assert all(action.value == value and first <= time <= last for action, time, (value, first, last) in seen)


@pytest.mark.parametrize(
    ("ignored", "cause"),
    [(agent.TryNetwork, "not ready within 20 s"), (roles.StartWorkers, "workers did not reach the scheduler")],
)
@pytest.mark.parametrize("min_nodes", [None, 2])
def test_a_straggler(ignored, cause, min_nodes):
    world = World(start_timeout=20, min_nodes=min_nodes)
    world.agents["n3"].ignores = ignored
    _, result, outcome = play([], world)
    assert result == ((0, "") if min_nodes else (75, "n3"))
    assert cause in (world.state.left_out["n3"] if min_nodes else outcome.reason)


def test_a_slow_start_leaves_out_no_node_that_is_about_to_answer():
    world = World(start_timeout=20, min_nodes=1)
    assert play([(0, outage("n1", 14))], world)[1] == (0, "") and not world.state.left_out


@pytest.mark.parametrize("min_nodes", [None, 2])
def test_a_node_that_shares_no_network_is_the_one_blamed(min_nodes):
    stray = node(3, interfaces=(Interface("eth0", "10.9.0.3", 24),))
    world, result, _ = play([], facts=[node(1), node(2), stray], min_nodes=min_nodes)
    assert (result, set(world.state.left_out)) == (((0, ""), {"n3"}) if min_nodes else ((69, "n3"), set()))


@pytest.mark.parametrize(("min_nodes", "mode", "left_out"), [(None, "tcp", set()), (2, "ib", {"n3"})])
def test_auto_gives_up_a_bad_node_before_it_gives_up_rdma(min_nodes, mode, left_out):
    world = World([fabric_node(number) for number in (1, 2, 3)], min_nodes=min_nodes)

    def finding(probe):
        bad = probe.worker.startswith("n3") and world.state.plan.shared.mode == "ib"
        return Finding(probe.worker, probe.peer, (("rc_mlx5", "mlx5_0:1"),), device_error="damaged" if bad else "")

    world.finding = finding
    assert play([], world)[1] == (0, "")
    assert (world.state.plan.shared.mode, set(world.state.left_out)) == (mode, left_out)


@pytest.mark.parametrize("suspended", [True, False])
def test_a_probe_that_timed_out_in_a_suspension_is_made_again(suspended):
    world = World(1, workers_per_node=1)

    def finding(probe):
        world.finding = lambda probe: Finding(probe.worker)
        if suspended:
            world.post(events.Resumed())
        return Finding(probe.worker, silent="no answer")

    world.finding = finding
    assert play([], world)[1] == ((0, "") if suspended else (69, "n1"))


@pytest.mark.parametrize(("trouble", "note"), [(outage("n2", 25), False), (outage("n2"), True)])
def test_a_success_waits_for_a_node_that_is_out_of_reach(trouble, note):
    _, result, outcome = play([(19, trouble), (20, command_ends(0))])
    assert (result, outcome.notes) == ((0, ""), ("n2: the agent did not stop when asked",) if note else ())


def test_a_stop_signal_cuts_that_wait_short():
    world, result, _ = play([(19, outage("n2")), (20, command_ends(0)), (22, TERM)])
    assert result == (0, "") and world.times(actions.Finish)[0] < 30


@pytest.mark.parametrize("min_nodes", [None, 1])
def test_a_head_that_shares_no_network_is_the_one_blamed(min_nodes):
    stray = node(1, interfaces=(Interface("eth0", "10.9.0.1", 24),))
    assert play([], facts=[stray, node(2), node(3)], min_nodes=min_nodes)[1] == (69, "n1")
