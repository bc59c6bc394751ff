"""Every fault ends the job with its status and root cause, and leaves nothing behind."""

import json
import re
import time

import pytest

from tests.lab.hosts import HAS_CGROUPS, wait_until
from tests.lab.user import found

pytestmark = pytest.mark.slurm
needs_cgroups = pytest.mark.skipif(not HAS_CGROUPS, reason="the lab enforces memory only with version 1 cgroups")
RIGHT_SUM = f"the sum is {sum(number**2 for number in range(40))}"


def holding(user, flags="", options="-w node[01-03]"):
    return user.up(options, f"{flags} -- python hold.py").expect("holding")


def agent(user, node):
    (pid,) = user.pids(node, r"^\S*python\S* -P -m daskslurm.agent")
    return pid


def assert_report(log, where, *parts):
    """The report is the last thing in the log."""
    *_, report = log.rpartition("daskslurm: failed on ")
    assert report.startswith(where) and report.splitlines()[-1].startswith("  log "), log
    assert all(part in report for part in parts), log


def installed(user, package):
    return user.python(
        f"import importlib.util as u; print(*u.find_spec({package!r}).submodule_search_locations)"
    ).strip()


def hide(alter, node, path):
    alter(node, f"mount -t tmpfs -o ro tmpfs {path}", f"umount {path}")


@pytest.mark.parametrize(
    ("command", "status", "cause"),
    [
        ("sh -c 'exit 3'", 3, "the command exited with status 3"),
        ("sh -c 'sleep 1000 & kill -9 $$'", 137, "the command was killed by SIGKILL"),
    ],
)
@pytest.mark.concurrent
def test_the_command_fails(user, command, status, cause):
    assert_report(user.up("-w node[01-02]", f"-- {command}").wait(status), "node01 while running", cause)
    user.assert_nothing_left()


@pytest.mark.concurrent
def test_the_command_does_not_exist(user):
    job = user.up("-w node[01-02]", "-- no-such-program")
    assert_report(job.wait(127), "node01", "'no-such-program' was not found")
    assert "distributed" not in job.node_log("node01")
    user.assert_nothing_left()


@pytest.mark.concurrent
def test_the_status_is_the_commands_under_a_bare_srun(user):
    assert_report(
        user.run("srun -Q -w node[01-02] daskslurm up -- sh -c 'exit 3'", status=3).split("srun: error")[0],
        "node01",
    )


def test_nodes_lack_the_interface(alter, user):
    for node in ("node02", "node04"):
        alter(node, "ip link set ib0 down", "ip link set ib0 up")
    log = user.up("-N4", "--interface ib0 -- true").wait(69)
    assert_report(log, "node[02,04] while checking nodes", "no interface ib0", "eth0 (10.77.0.0/24)", "node02.log")
    assert "node03: stopping: node[02,04] failed while checking nodes; see their logs" in log
    user.assert_nothing_left()


@pytest.mark.parametrize(
    ("node", "package", "cause"),
    [
        ("node02", "distributed", "distributed is not installed"),
        ("node02", "daskslurm", "the agent could not start"),
        ("node02", "tornado", "cannot import distributed"),
    ],
)
def test_a_node_lacks_a_package(alter, user, node, package, cause):
    hide(alter, node, installed(user, package))
    assert_report(user.up("-N3", "-- true").wait(69), node, cause)
    user.assert_nothing_left()


def test_the_first_node_lacks_daskslurm(alter, user):
    hide(alter, "node01", installed(user, "daskslurm"))
    log = user.run("salloc -Q -N3 daskslurm up -- true", status=69)
    assert_report(log, "node01", "the agent could not start")
    assert "node03: stopping: node01 failed" in log
    user.assert_nothing_left()


@pytest.mark.concurrent
def test_a_node_has_another_python(user):
    disguise = (
        "import platform, socket\nif socket.gethostname() == 'node02': platform.python_version = lambda: '3.99.0'"
    )
    user.write("site/sitecustomize.py", disguise)
    log = user.up("-w node[01-03]", "-- true", env={"PYTHONPATH": str(user.directory / "site")}).wait(69)
    assert_report(log, "node02", "python is 3.99.0 here, but")
    user.assert_nothing_left()


def test_a_node_has_another_dask(user):
    user.write("other/dask-2001.1.0.dist-info/METADATA", "")
    (user.directory / "other/dask").symlink_to(installed(user, "dask"))
    (user.lab["node02"].tmp / "site").symlink_to(user.directory / "other")
    try:
        log = user.up("-N3", "-- true", env={"PYTHONPATH": "/tmp/site"}).wait(69)
    finally:
        (user.lab["node02"].tmp / "site").unlink()
    assert_report(log, "node02", "dask is 2001.1.0 here, but")
    user.assert_nothing_left()


def test_a_node_lacks_a_writable_directory(alter, user):
    scratch = user.directory / "scratch"
    user.run("mkdir scratch")
    hide(alter, "node03", scratch)
    assert_report(
        user.up("-N3", f"--local-directory {scratch} -- true").wait(69), "node03", "cannot write to the spill"
    )
    assert not list(scratch.iterdir())


@pytest.mark.concurrent
def test_the_scheduler_fails_at_start(user):
    log = user.up("-w node[01-03]", "--scheduler-option port=1 -- true").wait(70)
    assert_report(log, "node01 while starting the scheduler", "PermissionError")
    assert log.count("stopping: node01 failed while starting the scheduler; see its log") == 2
    user.assert_nothing_left()


@pytest.mark.concurrent
def test_a_preload_of_the_scheduler_fails(user):
    user.write("bad.py", "def dask_setup(scheduler): raise ValueError('bad preload')")
    assert_report(user.up("-w node01", "--scheduler-option preload=bad.py -- true").wait(70), "node01", "bad preload")


@pytest.mark.concurrent
def test_the_scheduler_is_killed(user):
    job = holding(user)
    user.kill("node01", found(job.log)["scheduler"])
    log = job.wait(70)
    assert_report(log, "node01 while running", "the scheduler was killed by SIGKILL")
    assert "last lines from node01" in log and log.count("stopping: node01 failed") == 2
    user.assert_nothing_left()


@pytest.mark.long
def test_the_scheduler_stands_still(user):
    job = holding(user, "--node-timeout 6 --scheduler-option worker-ttl=1s", "-N2")
    user.kill("node01", found(job.log)["scheduler"], "STOP")
    assert_report(job.wait(70), "node01 while running", "the scheduler did not respond for 6 s", "worker-ttl")
    user.assert_nothing_left()


@pytest.mark.parametrize("signal", ["SIGTERM", pytest.param("SIGKILL", marks=pytest.mark.long)])
@pytest.mark.concurrent
def test_a_command_that_ends_quietly_as_the_scheduler_dies_is_no_success(user, signal):
    code = "import distributed, os, signal; pid = distributed.Client().run_on_scheduler(os.getpid)\n"
    code += f"os.kill(pid, signal.{signal}); os._exit(0)"
    log = user.up("-w node01", ["--", "python", "-c", code]).wait(70)
    assert_report(log, "node01 while running", f"the scheduler was killed by {signal}")


@pytest.mark.parametrize(
    ("node", "signal"), [("node01", "KILL"), ("node03", "KILL"), pytest.param("node03", "TERM", marks=pytest.mark.long)]
)
@pytest.mark.concurrent
def test_an_agent_is_killed(user, node, signal):
    job = holding(user)
    user.kill(node, agent(user, node), signal)
    assert_report(job.wait(70), f"{node} while running", "agent")
    # Slurm kills what a dead task leaves, which may come before its spill directory is removed.
    user.assert_nothing_left([host for host in user.lab.nodes if host.name != node])
    assert not user.pids(node, "")


@pytest.mark.concurrent
def test_the_head_is_killed_under_a_bare_srun(user):
    job = user.batch("-w node[01-02]", "srun daskslurm up -- python hold.py").expect("holding")
    (pid,) = user.pids("node01", r"^\S*python\S* \S*/daskslurm up")
    user.kill("node01", pid)
    log = job.wait(None)
    assert log.count("failed on node01 while running (exit 70)") == 1 and job.field("JobState") == "FAILED"
    assert not job.scheduler_file.exists()


@pytest.mark.concurrent
def test_the_launcher_is_killed(user):
    job = user.batch("-w node[01-02]", "daskslurm up -- python hold.py; sleep 100").expect("holding")
    (pid,) = user.pids("node01", r"/daskslurm up")
    user.kill("node01", pid)
    job.expect("cause  the launcher died")
    assert job.record("outcome")["status"] == 70
    wait_until(
        lambda: user.leftovers() and all("sleep" in one or "slurm_script" in one for one in user.leftovers()),
        user.leftovers,
    )


@pytest.mark.long
def test_a_stopped_launcher_is_no_fault_until_it_is_killed(user):
    job = user.batch("-N1", "daskslurm up --node-timeout 1 -- python hold.py; sleep 100").expect("holding")
    (pid,) = user.pids("node01", r"/daskslurm up")
    user.kill("node01", pid, "STOP")
    time.sleep(5)
    assert "running" in user.run("daskslurm status")
    user.kill("node01", pid)  # with beats unread, so its connection is reset
    job.expect("cause  the launcher died")


@pytest.mark.long
def test_a_node_cannot_reach_the_head(firewall, user):
    firewall("node01", "ip saddr { 10.77.0.3, 10.78.0.3 } tcp dport > 10000 tcp flags == syn drop")
    log = user.run("salloc -Q -N3 daskslurm up --start-timeout 8 -- true", status=75)
    assert_report(log, "node03 while starting agents", "started, but did not reach the head within 8 s")
    user.assert_nothing_left()


def test_a_node_cannot_reach_the_scheduler(firewall, user):
    firewall("node02", "tcp dport 8786 drop", hook="output")
    log = user.up("-N2", "--start-timeout 12 --scheduler-option port=8786 -- true").wait(75)
    assert_report(log, "node02 while starting workers", "workers did not reach the scheduler within 12 s")
    user.assert_nothing_left()


@pytest.mark.long
def test_workers_cannot_reach_each_other(firewall, user):
    firewall("node03", "ip saddr 10.78.0.2 tcp flags == syn reject with tcp reset")
    log = user.up("-N3", "--node-timeout 6 -- true").wait(69)
    assert_report(log, "node03 while proving connections", "workers on node02 cannot reach the workers here")


def test_a_node_does_not_see_the_run_directory(alter, user):
    user.run("mkdir -p state")
    hide(alter, "node02", user.state)
    log = user.up("-N3", "--start-timeout 8 -- true").wait(None)
    assert_report(log, "node02 while starting agents", "not see the run directory", "DASKSLURM_HOME")
    assert "(exit 69)" in log or "(exit 75)" in log
    user.assert_nothing_left()


def stall(user, node):
    """Python hangs at start on `node`, as on a hung mount."""
    user.write("site/sitecustomize.py", f"import socket, time\nif socket.gethostname() == '{node}': time.sleep(999)")
    return {"PYTHONPATH": str(user.directory / "site")}


def test_a_node_never_starts(user):
    log = user.up("-N3", "--start-timeout 8 -- true", stall(user, "node03")).wait(75)
    assert_report(log, "node03 while starting agents", "never started")
    user.assert_nothing_left()


@pytest.mark.long
def test_the_step_never_starts(user):
    log = user.batch("-N1", "srun sleep 999 & sleep 0.5; exec daskslurm up --start-timeout 2 -- true").wait(75)
    assert_report(log, "node01", "no agent started within 2 s", "--overlap")


@pytest.mark.long
def test_min_nodes_starts_without_a_node_that_never_does(user):
    log = user.up("-N3", "--start-timeout 14 --min-nodes 2 -- true", stall(user, "node03")).wait()
    assert "warning: going on without node03" in log and "2 workers on 2 nodes" in log


@pytest.mark.concurrent
def test_a_worker_that_loses_the_scheduler_is_restarted(user):
    code = "import distributed; c = distributed.Client()\n"
    code += (
        "c.run(lambda dask_worker: dask_worker.loop.call_later(0.2, dask_worker.batched_stream.comm.abort) and None)"
    )
    job = user.up("-w node01", ["--", "python", "-c", f"{code}; import time; time.sleep(99)"])
    job.expect("worker node01-0 lost its connection to the scheduler; restarting it")


@pytest.mark.concurrent
def test_under_a_bare_srun_all_nodes_notice_a_home_that_cannot_be_written(user):
    output = user.run("srun -N2 daskslurm up -- true", status=69, env={"DASKSLURM_HOME": "/usr/state"})
    assert output.count("cannot create /usr/state") == 2


@pytest.mark.concurrent
def test_one_worker_is_killed(user):
    job = holding(user, options="-w node[01-02]")
    user.kill("node02", found(job.log)["node02-0"])
    job.expect("worker node02-0 was killed by SIGKILL; restarting it")
    user.write("release", "")
    log = job.wait()
    assert RIGHT_SUM in log and log.count("node02-0 was killed") == 1
    user.assert_nothing_left()


@pytest.mark.concurrent
def test_a_worker_that_hangs_is_restarted(user):
    job = holding(user, "--scheduler-option worker-ttl=1s", "-w node[01-02]")
    user.kill("node02", found(job.log)["node02-0"], "STOP")
    job.expect("worker node02-0 was silent for over 5 s (Dask's worker-ttl); restarting it")
    user.write("release", "")
    assert RIGHT_SUM in job.wait()
    user.assert_nothing_left()


def test_the_end_of_a_workers_lifetime_is_no_death(user):
    code = "import distributed, time; c = distributed.Client()\n"
    code += "while sum(event.get('action') == 'add-worker' for _, event in c.get_events('all')) < 2: time.sleep(0.1)"
    flags = ["--worker-option=lifetime=6s", "--worker-option=lifetime-restart=true"]
    assert "restarting" not in user.up("-N1", [*flags, "--", "python", "-c", code]).wait()


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        ("raise ValueError('bad preload')", "ValueError: bad preload"),
        ("__import__('os').abort()", "was killed by SIGABRT while it started"),
    ],
)
@pytest.mark.concurrent
def test_workers_die_over_and_over(user, setup, cause):
    user.write("bad.py", f"def dask_setup(worker): {setup}")
    log = user.up("-N2", "--worker-option preload=bad.py -- sleep 100").wait(70)
    assert_report(log, "node", cause)
    user.assert_nothing_left()


DIES_ONCE_RUNNING = """
import os, threading, time
def dask_setup(worker):
    def die():
        while not (worker.status.name == "running" and os.path.exists("ready")):
            time.sleep(0.05)
        time.sleep(1)  # Its nanny must hear that it has started.
        os._exit(0)
    threading.Thread(target=die, daemon=True).start()
"""


@pytest.mark.concurrent
def test_workers_that_have_started_die_over_and_over(user):
    user.write("bad.py", DIES_ONCE_RUNNING)
    log = user.up("-N2", "--worker-option preload=bad.py -- sh -c 'touch ready; sleep 100'").wait(70)
    assert_report(log, "node", "died 6 times")
    user.assert_nothing_left()


@needs_cgroups
@pytest.mark.parametrize(
    ("code", "status", "who"),
    [
        ("hog()", 137, "cause  the command"),
        ("c = distributed.Client(); c.submit(hog).result()", 1, "note   node01: a worker"),
    ],
)
@pytest.mark.concurrent
def test_the_cgroup_kills_for_memory(user, code, status, who):
    flags = ["--set=distributed.worker.memory.terminate=false", "--set=distributed.scheduler.allowed-failures=0"]
    program = f"import distributed\ndef hog(): return len(b'x' * 2**31)\n{code}"
    log = user.up("-w node01 --mem=1G", [*flags, "--", "python", "-c", program]).wait(status)
    assert_report(
        log, "node01", f"{who} was killed as the node ran out of memory (the job may use 1 GiB there)", "--mem"
    )
    user.assert_nothing_left()


@pytest.fixture
def halt(lab, user):
    halted = []
    yield lambda name: (halted.append(lab[name]), lab[name].halt())
    for node in halted:
        lab.boot(node)


def test_a_worker_node_dies(user, halt):
    job = holding(user, "--node-timeout 6", "-N3 --no-requeue")
    halt("node03")
    job.expect("  log ")
    assert_report(job.log, "node03 while running (exit 70)", "died")
    assert not job.scheduler_file.exists()


@pytest.mark.long
def test_the_journal_and_finished_items_outlast_a_dead_first_node(user, halt):
    sweep = "import scaled; from daskslurm import resume; "
    sweep += "print(sum(resume.map(scaled.noted, range(560), [0.5] * 560, store='s')))"
    job = user.up("-w node[01-02] -c2 -t1 --no-requeue", ["--grace=1", "--", "python", "-c", sweep])
    job.expect("tasks a second, about").expect("will not fit in the time limit")
    time.sleep(4)
    halt("node01")
    finished = len((user.directory / "ran").read_text().split())
    (tasks,) = json.loads(user.run(f"daskslurm report --json {job.id}"))["tasks"]
    assert finished - 10 * 8 <= tasks["done"] <= finished  # Eight finish each second.
    log = user.up("-w node[03-04] -c4", ["--", "python", "-c", sweep]).wait()
    assert f"{sum(range(560))}\n" in log and int(re.search(r"s: (\d+) of 560 items", log)[1]) >= finished - 3 * 8


@pytest.mark.parametrize("node", ["node03", pytest.param("node01", marks=pytest.mark.long)])
def test_a_node_is_cut_off_the_fast_network(firewall, user, node):
    job = holding(user, "--node-timeout 8")
    firewall(node, "iifname ib0 drop")
    assert_report(job.wait(70), f"{node} while running", "cut off: silent on ib0")
    user.assert_nothing_left()


@pytest.mark.parametrize("fault", ["dead", pytest.param("cut off", marks=pytest.mark.long)])
def test_min_nodes_finishes_without_a_lost_node(firewall, user, halt, fault):
    job = holding(user, "--min-nodes 2 --node-timeout 6", "-N3 --no-kill")
    halt("node03") if fault == "dead" else firewall("node03", "iifname ib0 drop")
    job.expect("warning: going on without node03")
    user.write("release", "")
    job.expect("the command succeeded (exit 0)")
    assert RIGHT_SUM in job.log and "not checked on node03" in job.log


@pytest.mark.parametrize("stale", ['{"type": "Scheduler", "address": "tcp://10.77.0.1:1"}', '{\n  "type": "Sch'])
@pytest.mark.concurrent
def test_a_stale_scheduler_file_is_replaced(user, stale):
    path = user.write("cluster.json", stale)
    code = "import distributed; print('threads', len(distributed.Client(scheduler_file='cluster.json').nthreads()))"
    assert "threads 1" in user.up("-N1", ["--scheduler-file=cluster.json", "--", "python", "-c", code]).wait()
    assert not path.exists()


def test_two_jobs_share_nodes_but_never_a_scheduler_file(user):
    first = user.up("-N2", "--scheduler-file shared.json").ready()
    before = (user.directory / "shared.json").read_text()
    assert "belongs to a live cluster" in user.up("-N2 -w node[01-02]", "--scheduler-file shared.json -- true").wait(69)
    user.up("-N2 -w node[01-02]", "-- true").wait()
    assert (user.directory / "shared.json").read_text() == before and not first.over


@pytest.mark.concurrent
def test_two_ups_in_a_row(user):
    job = user.batch("-N2", "daskslurm up -- false; srun daskslurm up -- true")
    assert job.wait().count("ready in") == 2
    assert [job.record("outcome", run)["status"] for run in (1, 2)] == [1, 0]


@pytest.mark.concurrent
def test_a_job_that_was_killed_misleads_nobody(user):
    job = user.up("-N2").ready()
    user.run(f"scancel --signal=KILL --full {job.id}")
    job.wait(None)
    assert json.loads(user.run(f"daskslurm status --json {job.id}"))["state"] in ("killed", "failed", "ended")
    assert "DaskSlurmError" in user.python(f"import daskslurm; daskslurm.connect({job.id})", status=1)


@pytest.mark.concurrent
def test_a_command_that_ignores_term(user):
    job = user.up("-N1", ["--", "sh", "-c", "trap '' TERM; echo holding; sleep 999"]).expect("holding")
    user.run(f"scancel {job.id}")
    assert "the command ignored SIGTERM, and was killed" in job.wait(None)
    user.assert_nothing_left()


@pytest.mark.concurrent
def test_children_that_do_not_stop(user):
    job = holding(user, options="-w node[01-02]")
    pids = found(job.log)
    user.kill("node02", pids["node02-0"], "STOP")
    user.kill("node01", pids["scheduler"], "STOP")
    user.run(f"daskslurm down {job.id}")
    assert "node01: the scheduler did not stop when asked, and was killed" in job.wait()
    user.assert_nothing_left()


@pytest.mark.parametrize(("flag", "which"), [("--local-directory=state", "spill"), ("", "log")])
def test_a_disk_is_full(alter, user, flag, which):
    user.run("mkdir -p state")
    alter("node01", f"mount -t tmpfs -o size=20m,uid={user.uid} tmpfs {user.state}", f"umount -l {user.state}")
    log = user.up("-N1", f"{flag} -- sh -c 'cat /dev/zero > state/filler'").wait(1)
    assert_report(log, "node01", f"the {which} disk at", "is full")
    assert "Traceback" not in log
    user.assert_nothing_left()
