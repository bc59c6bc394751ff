"""Seeded runs of the head. Each ends with exactly one outcome, which `World.run` checks."""

import os

import pytest

from daskslurm.head import actions, events
from daskslurm.protocol import agent, roles
from daskslurm.protocol.hellos import Status
from daskslurm.protocol.session import longest_silence
from daskslurm.report.failures import rank
from tests.unit.head.simulation import HEAD, World

SEEDS = range(int(os.environ.get("DASKSLURM_TEST_SEEDS", 150)))
TIMEOUT = 6


def troubled(seed, spare=0, **options):
    """A healthy cluster, with all that is no fault."""
    count = 3 + seed % 4
    world = World(count, seed, node_timeout=TIMEOUT, min_nodes=count - spare if spare else None, **options)
    chance, others = world.random, sorted(world.agents.keys() - {HEAD})
    for number in range(8):  # far enough apart that two outages do not add up to one long one
        time, seconds = number * 2 * TIMEOUT + chance.uniform(0, 2), chance.uniform(0, TIMEOUT - 1)
        for name in chance.sample(others, chance.randint(0, len(others))):
            world.at(time, lambda name=name, seconds=seconds: world.outage(name, seconds))
        death = roles.WorkerRestarted("worker", roles.Death(roles.DeathCause.EXITED, -9))
        world.at(time + 3, lambda death=death: world.agents[HEAD].say(death))
        world.at(chance.uniform(0, 3 * 2**number), world.suspend_and_resume)
        world.at(chance.uniform(0, 40), lambda number=number: world.post(events.Requested(number, Status(run=""))))
    return world, chance, others


def strike(world, name, kind):
    node = world.agents[name]
    if kind == "dies":
        node.die()
    elif kind == "falls silent":
        world.outage(name, 10**6)
    else:
        node.say(agent.NodeFailed("it failed", "", 69))


@pytest.mark.parametrize("command_takes", [0, 3, 40])
def test_no_failure_without_a_fault(command_takes):
    for seed in SEEDS:
        world, _, _ = troubled(seed, command_takes=command_takes)
        outcome = world.run()
        assert (outcome.status, outcome.failures, world.command_code) == (0, (), 0), seed
        assert len(world.actions(actions.RunCommand)) == 1 and "going on without" not in world.log, seed
        assert all(node.stopped for node in world.state.members()), seed


@pytest.mark.parametrize("kind", ["dies", "falls silent", "fails"])
def test_the_first_fault_is_blamed_and_not_what_follows_from_it(kind):
    for seed in SEEDS:
        world = World(3 + seed % 4, seed, node_timeout=TIMEOUT)
        chance = world.random
        first, second = chance.sample(sorted(world.agents.keys() - {HEAD}), 2)
        time = chance.uniform(1.2, 5)
        world.at(time, lambda world=world, first=first: strike(world, first, kind))
        noticed = time + (longest_silence(TIMEOUT) + 0.5 if kind == "falls silent" else 0)
        world.at(noticed + chance.uniform(0, 0.1), lambda world=world: world.end_command(1))
        world.at(noticed + chance.uniform(0.11, 1), lambda world=world, second=second: strike(world, second, "fails"))
        outcome = world.run()
        assert rank(outcome.failures)[0].first.host == first and outcome.status in (69, 70), seed


@pytest.mark.parametrize("kind", ["dies", "falls silent", "fails"])
def test_a_fault_amid_trouble_is_no_success_and_blames_no_healthy_node(kind):
    for seed in SEEDS:
        world, chance, others = troubled(seed, command_takes=80)
        victim = chance.choice(others)
        world.at(chance.uniform(1.2, 30), lambda world=world, victim=victim: strike(world, victim, kind))
        outcome = world.run()
        assert outcome.status and {failure.host for failure in outcome.failures} == {victim}, seed


@pytest.mark.parametrize("kind", ["dies", "falls silent", "fails"])
def test_min_nodes_loses_only_the_faulty(kind):
    for seed in SEEDS:
        world, chance, others = troubled(seed, spare=2, command_takes=60, start_timeout=60)
        victims = chance.sample(others, 2)
        for victim in victims:
            world.at(chance.uniform(0, 10), lambda world=world, victim=victim: strike(world, victim, kind))
        outcome = world.run()
        assert (outcome.status, set(world.state.left_out)) == (0, set(victims)), seed


@pytest.mark.parametrize("command_code", [0, 1])
def test_a_dead_scheduler_is_blamed_however_the_command_ends(command_code):
    for seed in SEEDS:
        world, chance, _ = troubled(seed)
        world.at(chance.uniform(0, 20), lambda world=world: world.kill_scheduler(command_code))
        outcome = world.run()
        assert (outcome.status, outcome.reason) == (70, "the scheduler died"), seed
