"""Joins, drains, queue waits and refusals, with the real heads of the cluster and of its jobs."""

import itertools
import os

import pytest

from daskslurm.head import actions
from daskslurm.head.autoscale.queueing import MOST_QUEUED
from daskslurm.protocol import roles
from daskslurm.protocol.submitter import Cancel, Submit, ViewQueue
from daskslurm.rundir.records import Size
from daskslurm.slurm.limits import RefusalKind
from tests.unit.head.simulated_jobs import THREADS, ElasticWorld
from tests.unit.head.simulation import HEAD

JOBQUEUE = {"shebang": "#!/bin/sh"}


@pytest.fixture(params=range(int(os.environ.get("DASKSLURM_TEST_SEEDS", 8))))
def seed(request):
    return request.param


def fixed(nodes):
    return Size(nodes, nodes)


def adaptive(least, most, idle_after=60):
    return Size(least, most, idle_after=idle_after)


def states(world):
    return {job.slurm_state for job in world.jobs.values()}


def test_a_size_is_reached_with_a_bounded_queue_and_no_job_too_many(seed):
    world = ElasticWorld(fixed(25), seed, command_takes=90, queue_wait=(5, 20))
    world.at(80, lambda: seen.append(len(world.admitted)))
    seen = []
    assert world.run().status == 0
    assert seen == [25] == [len(world.jobs)] and world.most_queued <= MOST_QUEUED and states(world) == {"COMPLETED"}
    assert world.actions(actions.Finish)[0].summary["usage"]["further_jobs"] == 25


def test_queued_jobs_are_cancelled_in_one_call_before_running_ones_are_drained(seed):
    world = ElasticWorld(fixed(3), seed, queue_wait=(0, 1))
    world.at(10, lambda: setattr(world, "queue_wait", (500, 600)) or world.scale(fixed(8)))
    world.at(30, lambda: world.scale(fixed(3)))
    world.run()
    assert [job.slurm_state for job in world.jobs.values()] == ["COMPLETED"] * 3 + ["CANCELLED"] * 5
    assert len(world.calls(Cancel)) == 1 and all(job.ended_at > 100 for job in world.in_slurm("COMPLETED"))


def test_a_drain_is_called_off_rather_than_a_job_submitted(seed):
    world = ElasticWorld(fixed(4), seed, queue_wait=(0, 1))
    world.at(20, lambda: (world.scale(fixed(0)), world.scale(fixed(4))))
    world.run()
    assert len(world.jobs) == 4 and "has left" not in world.log


def test_short_pauses_cost_no_job_and_a_long_one_frees_them_all(seed):
    world = ElasticWorld(adaptive(0, 6), seed, command_takes=400, queue_wait=(0, 10))
    for time in (5, 70, 135):
        world.at(time, lambda: world.add_work(30 * 6 * THREADS))
    world.run()
    assert len(world.jobs) == 6 and not world.calls(Cancel) and not world.backlog and not world.lost
    assert states(world) == {"COMPLETED"} and all(135 + 60 < job.ended_at < 250 for job in world.jobs.values())


def test_a_size_is_kept_across_time_limits_and_no_job_runs_into_its_own(seed):
    world = ElasticWorld(fixed(2), seed, job_limit=400, command_takes=1300, queue_wait=(20, 26))
    sizes = []
    for time in range(40, 1300, 5):
        world.at(time, lambda: sizes.append(len(world.admitted)))
    world.run()
    assert min(sizes) == 2 and world.most_held <= 4 and not world.lost and states(world) <= {"COMPLETED", "CANCELLED"}
    assert len(world.jobs) <= 12


def test_a_job_with_no_room_for_its_data_stays_until_its_time_limit_and_is_named_once(seed):
    world = ElasticWorld(fixed(1), seed, job_limit=400, command_takes=500)
    world.obstacle = "there is no room"
    world.at(50, lambda: world.scale(fixed(0)))
    world.run()
    (job,) = world.jobs.values()
    assert job.slurm_state == "COMPLETED" and job.ended_at - job.started_at > 270
    assert world.log.count("stays, as there is no room") == 1


def test_a_preempted_job_is_drained_and_replaced_however_often(seed):
    world = ElasticWorld(fixed(1), seed, command_takes=300, queue_wait=(0, 2))
    world.on_start = lambda job: job.after(world.random.uniform(0.1, 20), lambda: job.preempt(30))
    world.run()
    assert len(world.jobs) > 8 and not world.lost and "paused" not in world.log
    assert states(world) <= {"COMPLETED", "CANCELLED"}


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("refused", "no such partition"),
        ("broken", "dask is 2 here"),
        ("never", "PartitionTimeLimit"),
        ("dying", "was killed"),
    ],
)
def test_three_failures_in_a_row_pause_the_group_and_fail_the_work(seed, fault, cause):
    world = ElasticWorld(
        adaptive(0, 1), seed, command_takes=300, queue_wait=(900, 999) if fault == "never" else (0, 20)
    )
    world.at(1, lambda: world.add_work(10**6))
    if fault == "refused":
        world.refusal = lambda order: ("no such partition", "")
    world.is_broken = lambda job: fault == "broken"
    if fault == "dying":
        world.on_start = lambda job: job.after(10, lambda: job.end("FAILED"))
    for time in range(300) if fault == "never" else ():
        world.at(time, lambda: [setattr(job, "reason", cause) for job in world.jobs.values()])
    assert world.run().status == 0
    assert len(world.calls(Submit)) == 3 and cause in world.error and not world.backlog


def test_a_few_bad_nodes_among_good_ones_do_not_pause(seed):
    world, turns = ElasticWorld(fixed(12), seed, command_takes=200, queue_wait=(9, 9)), itertools.count()
    world.is_broken = lambda job: next(turns) in (0, 7, 11, 13)
    world.run()
    assert len(world.in_slurm("COMPLETED")) == 12 and "paused" not in world.log


def test_a_limit_on_jobs_is_waited_out_with_few_calls(seed):
    world = ElasticWorld(fixed(5), seed, command_takes=1100)
    world.refusal = lambda order: (
        len(world.jobs) >= 2 and world.now < 600 and ("QOSMaxSubmitJobPerUserLimit", "", RefusalKind.LIMIT)
    )
    world.run()
    assert len(world.in_slurm("COMPLETED")) == 5 and len(world.calls(Submit)) <= 5 + 6
    assert world.log.count("cannot grow for now") == 1


def test_an_outage_of_any_length_is_waited_out_and_fails_no_work(seed):
    world = ElasticWorld(adaptive(0, 1), seed, command_takes=3200, queue_wait=(0, 1))
    world.at(1, lambda: world.add_work(10**6))
    world.refusal = lambda order: world.now < 3000 and ("System submissions disabled", "", RefusalKind.OUTAGE)
    world.run()
    (job,) = world.jobs.values()
    assert job.started_at < 3065 and not world.error and world.log.count("System submissions disabled") == 1


def show_reasons(world, reasons):
    for time, reason in reasons.items():
        world.at(time, lambda reason=reason: [setattr(job, "reason", reason) for job in world.in_slurm("PENDING")])


@pytest.mark.parametrize(
    ("partition", "reasons"),
    [
        ("a,b", {3: "PartitionTimeLimit"}),
        ("a", {3: "InvalidAccount"}),
        ("a", {3: "PartitionNodeLimit"}),
        ("a", {3: "QOSNotAllowed", 9: "Priority"}),
    ],
)
def test_a_job_that_slurm_may_yet_start_is_not_cancelled(partition, reasons):
    world = ElasticWorld(fixed(1), command_takes=300, queue_wait=(200, 200))
    world.partition = partition
    show_reasons(world, reasons)
    world.run()
    assert [job.slurm_state for job in world.jobs.values()] == ["COMPLETED"]


def test_a_lasting_reason_is_told_once_and_again_when_it_changes():
    world = ElasticWorld(fixed(3), command_takes=900, queue_wait=(4000, 4000))
    show_reasons(world, {3: "Odd", 100: "Licenses", 200: "Odd", 300: "Priority", 500: "Resources"})
    world.run()
    told = [line.rpartition(": ")[2] for line in world.log.splitlines() if "waits in the queue" in line]
    assert told == ["Odd", "Licenses", "Odd", "Priority"]


def test_a_long_queue_is_looked_at_rarely():
    world = ElasticWorld(fixed(5), command_takes=1800, queue_wait=(4000, 4000))
    world.run()
    assert len(world.calls(ViewQueue)) < 70 and states(world) == {"CANCELLED"}


@pytest.mark.parametrize("how", ["ends", "dies", "falls silent"])
def test_whatever_happens_no_job_is_left_behind_and_none_fails_the_cluster(seed, how):
    world = ElasticWorld(adaptive(1, 5, 20), seed, job_limit=120, nodes_in_a_job=1 + seed % 2)
    choose = world.random
    world.command_takes = end = choose.uniform(1, 300)
    world.is_broken = lambda job: choose.random() < 0.1
    world.refusal = lambda order: choose.random() < 0.1 and ("refused", "", choose.choice(list(RefusalKind)))

    def trouble(job):
        faults = [lambda: job.end("CANCELLED"), lambda: job.preempt(10), lambda: setattr(job, "cut_off", True)]
        job.after(choose.choice([choose.uniform(0, 2), choose.uniform(0, 200)]), choose.choice([*faults, lambda: None]))

    world.on_start = trouble
    for _ in range(8):
        world.at(choose.uniform(2, 300), lambda: world.add_work(choose.uniform(0, 3000)))
        world.at(choose.uniform(2, 300), lambda: world.scale(choose.choice([fixed(0), fixed(4), adaptive(0, 5, 20)])))
    if how != "ends":
        world.at(end, lambda: world.die(silently=how == "falls silent"))
    outcome = world.run()
    assert outcome.status == 0 if how == "ends" else outcome is None
    for job in (job for job in world.jobs.values() if job.started_at is not None):
        assert job.ended_at <= max(world.ended_at + world.settings.node_timeout + 1.5, job.started_at + 1), job.log


def test_a_cluster_is_not_idle_while_its_first_workers_queue():
    world = ElasticWorld(fixed(1), command_takes=300, queue_wait=(200, 200))
    world.run()
    sent = [(time, one.message) for time, one in world.done if isinstance(one, actions.Send)]
    told = [(round(time, -2), message.value) for time, message in sent if isinstance(message, roles.KeepOpen)]
    assert told == [(0, True), (200, False)]


def test_a_command_that_shuts_its_scheduler_down_gives_the_jobs_back(seed):
    world = ElasticWorld(fixed(3), seed, command_takes=300, queue_wait=(0, 60))
    world.at(30, lambda: world.agents[HEAD].say(roles.SchedulerClosed()))
    assert world.run().status == 0
    assert len(world.jobs) == 3 and all(job.ended_at < 35 for job in world.jobs.values())


def test_no_job_is_submitted_near_the_end_of_the_first():
    world = ElasticWorld(fixed(0), limit=300, command_takes=280)
    world.at(200, lambda: world.scale(fixed(2)))
    world.run()
    assert not world.jobs and "near its end" in world.actions(actions.AnswerRequest)[0].answer.groups[0].note


@pytest.mark.parametrize("time", [250, 270, 300])
def test_a_size_of_a_slurmcluster_is_reached_while_an_idle_job_nears_its_limit(time):
    world, sizes = ElasticWorld(fixed(1), 0, job_limit=400, command_takes=500, **JOBQUEUE, queue_wait=(1, 5)), []
    world.at(time, lambda: world.scale(fixed(4)))
    world.at(450, lambda: sizes.append(len(world.admitted)))
    world.run()
    assert sizes == [4]


def test_a_size_of_a_slurmcluster_is_renewed_only_while_there_is_work(seed):
    world = ElasticWorld(fixed(2), seed, job_limit=400, command_takes=2400, **JOBQUEUE, queue_wait=(1, 5))
    sizes = {}
    for time in (200, 900, 1500, 2300):
        world.at(time, lambda time=time: sizes.update({time: len(world.admitted)}))
    world.at(1000, lambda: world.add_work(600 * 2 * THREADS))
    world.run()
    assert sizes == {200: 2, 900: 0, 1500: 2, 2300: 0} and not world.backlog
