"""Sizes as they are typed, the decision, groups' settings, and what Slurm says of further jobs."""

import asyncio
import math
import os
import tempfile
import time
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from daskslurm.client.scaling import adaptive_size, fixed_size
from daskslurm.errors import UsageError
from daskslurm.head.autoscale.decision import Work, decide
from daskslurm.head.autoscale.state import Capacity, Job
from daskslurm.jobs import scaling
from daskslurm.launcher.submitter import Submitter
from daskslurm.protocol.submitter import Submit
from daskslurm.rundir.paths import LOCAL, JobDirectory
from daskslurm.rundir.records import JobState, Request, ScaleRequest, Size
from daskslurm.settings import groups
from daskslurm.settings.resolve import resolve
from daskslurm.slurm import limits, shape
from daskslurm.slurm.job import SlurmJob
from daskslurm.slurm.limits import RefusalKind

NODE = Capacity(1, 4, 8, 100)
NOW = 1000


def job(key, state=JobState.RUNNING, idle=0, **details):
    return Job("default", state, 1, NOW - idle, id=key, capacity=NODE, **details)


def adaptive(least, most, in_workers=False):
    return Size(least, most, in_workers, idle_after=120)


@pytest.mark.parametrize(
    ("size", "work", "jobs", "missing", "released"),
    [
        (Size(13, 13, True), Work(), [], 3, []),
        (Size(3, 3), Work(), [job("a", JobState.QUEUED)], 1, []),
        (Size(2, 2), Work(), [job("a", JobState.QUEUED), job("b")], 0, ["a"]),
        (Size(2, 2), Work(), [job("a"), job("busy")], 0, ["a"]),
        (Size(2, 2), Work(), [job("a"), job("b", stays_until=NOW + 1)], 0, ["a"]),
        (Size(0, 0), Work(), [job("a")], 0, ["a"]),
        (Size(2, 2), Work(), [job("expiring")], 1, []),
        (Size(2, 2), Work(), [job("expiring"), job("b", JobState.QUEUED)], 0, []),
        (Size(2, 2), Work(), [job("expiring"), job("b")], 0, ["expiring"]),
        (adaptive(0, 9), Work(threads=25), [], 3, []),
        (adaptive(0, 9), Work(data=250), [], 2, []),
        (adaptive(0, 11, True), Work(threads=999), [], 1, []),
        (adaptive(0, None), Work(threads=999), [], 10, []),
        (adaptive(0, 9), Work(), [job("a", idle=119), job("b", idle=121)], 0, ["b"]),
        (adaptive(0, 9), Work(data=150), [job("a", idle=999)], 0, []),
        (adaptive(0, 1), Work(threads=999), [job("a")], 0, ["a"]),
    ],
)
def test_the_decision(size, work, jobs, missing, released):
    busy, expiring = ([one for one in jobs if one.id == name] for name in ("busy", "expiring"))
    decision = decide(size, replace(work, busy=busy), NODE, jobs, NODE, NOW, 10, expiring)
    assert (decision.missing, [one.id for one in decision.release]) == (missing, released)


@given(
    st.builds(
        lambda least, more, idle: Size(least, least + more * bool(idle), False, idle),
        st.integers(0, 5),
        st.integers(0, 5),
        st.sampled_from([None, 120]),
    ),
    st.builds(Work, st.integers(0, 99), st.integers(0, 999)),
    st.lists(st.tuples(st.sampled_from([JobState.QUEUED, JobState.JOINING, JobState.RUNNING]), st.integers(0, 300))),
)
def test_nothing_is_released_that_the_next_decision_would_ask_for(size, work, described):
    jobs = [job(str(index), state, idle) for index, (state, idle) in enumerate(described)]
    released = decide(size, work, Capacity(), jobs, NODE, NOW, 10).release
    after = decide(size, work, Capacity(), [one for one in jobs if one not in released], NODE, NOW, 10)
    assert not (released and after.missing) and not after.release
    assert size.minimum <= len(jobs) - len(released) + after.missing <= size.maximum


def test_sizes_from_python():
    assert fixed_size(32, None, {}) == Size(32, 32, in_workers=True)
    assert adaptive_size((0, math.inf), (None, None), "1m", {}) == Size(0, None, True, 60)
    assert adaptive_size((0, None), (None, 4), 5, {}) == Size(0, 4, False, 5)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: fixed_size(None, None, {"jobs": 2}), "equivalent here is nodes"),
        (lambda: fixed_size(2, 2, {}), "one size"),
        (lambda: fixed_size(-1, None, {}), "number of workers"),
        (lambda: adaptive_size((0, None), (None, None), 5, {"maximum_jobs": 2}), "maximum_nodes"),
        (lambda: adaptive_size((0, 8), (1, None), 5, {}), "both workers and nodes"),
        (lambda: adaptive_size((9, 8), (None, None), 5, {}), "swap them"),
        (lambda: resolve({"adapt": 76}, {}), "in quotes"),
        (lambda: resolve({"adapt": "16:1"}, {}), "as in 1:16"),
        (lambda: resolve({"adapt": "1:2", "local": True}, {}), "no other jobs"),
    ],
)
def test_bad_sizes_name_the_fix(call, expected):
    with pytest.raises(UsageError, match=expected):
        call()


@pytest.fixture
def cluster(home):
    (home / "c.yaml").write_text(
        "daskslurm:\n  presets:\n"
        "    GPU: {partition: gpu, gpus-per-node: 4, nodes: 2, env: {B: '2'}}\n"
        "    fast: {mode: ib}\n    ragged: {nodes: 2-4}\n"
    )
    options = {"mode": "tcp", "partition": "main", "mem": "9G", "threads_per_worker": 2, "time": "30", "nodes": "5"}
    return resolve({"config": str(home / "c.yaml"), "scheduler": "here", "env": {"A": "1"}, "name": "sea", **options})


def test_a_group_has_its_own_shape_and_the_rest_of_the_cluster(cluster):
    label, own = groups.settings_of("gpu", cluster)
    assert (label, own.partition, own.nodes, own.mem, own.threads_per_worker) == ("GPU", "gpu", "2", None, None)
    assert (own.env, own.time, own.mode, own.name, own.scheduler) == ({"A": "1", "B": "2"}, "30", "tcp", None, "job")


def test_nodes_is_the_size_of_a_cluster_here_and_each_job_has_one(cluster):
    (request,) = scaling.initial_requests(cluster)
    assert (request.size, request.settings["nodes"], request.settings["partition"]) == (Size(5, 5), None, "main")


@pytest.mark.parametrize(("group", "expected"), [("fast", "mode is ib here"), ("ragged", "cannot have 2-4 nodes")])
def test_a_group_that_cannot_join_is_refused_before_any_job(cluster, group, expected):
    with pytest.raises(UsageError, match=expected):
        scaling.make_request(Size(1, 1), group, cluster)


@pytest.mark.parametrize(
    ("reason", "never", "own"),
    [
        ("Resources", False, False),
        ("QOSMaxJobsPerUserLimit", False, True),
        ("AssocGrpCpuLimit", False, True),
        ("QOSMaxWallDurationPerJobLimit", True, False),
        ("PartitionTimeLimit", True, False),
    ],
)
def test_queue_reasons(reason, never, own):
    assert (limits.never_starts(SlurmJob("1", "PENDING", reason)), limits.waits_for_own_jobs(reason)) == (never, own)


@pytest.mark.parametrize(
    ("printed", "kind"),
    [
        ("QOSMaxSubmitJobPerUserLimit; Job violates accounting/QOS policy (job submit limit)", RefusalKind.LIMIT),
        ("QOSMaxCpuPerJobLimit; Job violates accounting/QOS policy (job submit limit)", RefusalKind.PERMANENT),
        ("Required partition not available (inactive or drain)", RefusalKind.OUTAGE),
        ("System submissions disabled", RefusalKind.OUTAGE),
        ("The cluster is down for Maintenance; Unspecified error", RefusalKind.OUTAGE),
        ("Requested node configuration is not available", RefusalKind.PERMANENT),
    ],
)
def test_refusals(printed, kind):
    assert limits.kind_of_refusal(printed) is kind


@pytest.mark.parametrize(
    ("limit", "minutes"), [("30", 30), ("1:30", 1.5), ("2:00:00", 120), ("1-2", 1560), ("0", math.inf)]
)
def test_time_limits(limit, minutes):
    assert shape.minutes(limit) == minutes


def test_resources_count_however_they_are_set():
    settings = resolve(
        {"worker_set": {"distributed": {"worker": {"resources": {"GPU": 1}}}}, "worker_option": {"resources": "A=1"}},
        {},
    )
    assert groups.resources("g", settings) == ("g", "A", "GPU")


@pytest.mark.parametrize(
    ("fault", "cause", "passes"), [("controller", "cannot reach Slurm", True), ("disk", "FileNotFoundError", False)]
)
def test_the_submitter_answers_whatever_goes_wrong(home, monkeypatch, fault, cause, passes):
    for name in ("sbatch", "squeue", "sinfo", "scontrol"):
        (home / name).write_text("#!/bin/sh\necho 'error: Unable to contact slurm controller' >&2; exit 1\n")
        (home / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{home}:{os.environ['PATH']}")
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    if fault == "disk":
        monkeypatch.setattr(tempfile, "tempdir", str(home / "absent"))

    async def submit():
        answers, run = asyncio.Queue(), JobDirectory.of(LOCAL, "local-host-1").new_run()
        Submitter(run, Request("", (), {}), answers.put_nowait).on_message(Submit(1, ScaleRequest(), 1, None))
        return await asyncio.wait_for(answers.get(), 60)

    refusal = asyncio.run(submit())
    assert cause in refusal.cause and (refusal.kind_of_refusal is RefusalKind.OUTAGE) == passes
