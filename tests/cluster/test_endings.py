"""Cancelling, interrupting, warnings, time limits and requeues."""

import re
import shlex

import pytest
import zarr

from tests.lab.hosts import wait_until

pytestmark = pytest.mark.slurm
# Its handler shows that the cluster is still up when the command hears of the end.
PATIENT = """
import signal, sys, time, daskslurm, distributed
client = distributed.Client()
def last_words(*_):
    print("last task:", client.submit(sum, [1, 2]).result(timeout=4)); sys.exit(0)
signal.signal(signal.SIGTERM, last_words)
print("holding")
while not daskslurm.ending(): time.sleep(0.05)
print("ending: True")
time.sleep(999)
"""
COMMAND = ["--", "python", "-c", PATIENT]


def start_again(job):
    """Slurm would hold a requeued job for two minutes, as a node refuses it in the second that it last ended."""
    wait_until(lambda: job.field("JobState") == "PENDING", "the requeue")
    job.user.lab.login.root("scontrol", "update", f"jobid={job.id}", "starttime=now+3")


@pytest.mark.concurrent
def test_scancel(user):
    job = user.up("-N2", ["--", "sh", "-c", 'python -c "$0"; true', PATIENT]).expect("holding")
    user.run(f"scancel {job.id}")
    log = job.wait(None)
    assert "last task: 3" in log and "daskslurm: cancelled (exit 143)" in log and "Traceback" not in log
    assert re.search(rf"{job.id} +cancelled", user.run("daskslurm status"))
    user.assert_nothing_left()


@pytest.mark.concurrent
def test_scancel_while_starting(user):
    job = user.up("-N3", COMMAND).expect("3 workers, mode")
    user.run(f"scancel {job.id}")
    log = job.wait(None)
    assert "(exit 143)" in log and "Traceback" not in log and "failed" not in log
    user.assert_nothing_left()


@pytest.mark.concurrent
def test_ctrl_c(user):
    user.write("patient.py", PATIENT)
    terminal = user.terminal("salloc -N2 bash --norc")
    terminal.expect("bash-")
    terminal.type("daskslurm up -- python patient.py; echo status $?\n")
    terminal.expect("holding")
    terminal.type("\x03")
    terminal.expect("status 130")
    assert "last task: 3" in terminal.shown and "Traceback" not in terminal.shown
    user.assert_nothing_left()


@pytest.mark.parametrize("target", ["--batch", ""])
@pytest.mark.concurrent
def test_a_warning_signal_turns_ending_true(user, target):
    job = user.up("-N2", COMMAND).expect("holding")
    user.run(f"scancel --signal=USR2 {target} {job.id}")
    job.expect("ending: True")
    assert not job.over and "SIGUSR2 was received" in job.log


@pytest.mark.parametrize("limit", ["10", pytest.param("UNLIMITED", marks=pytest.mark.long)])
def test_preemption_with_a_grace_time_warns_and_keeps_the_cluster(lab, user, limit):
    slow = '#!/bin/bash\nset -o pipefail\n[ -e busy ] && sleep 3\n/usr/bin/scontrol "$@" | tee -a said\n'
    user.write("bin/scontrol", slow, 0o755)
    script = f"PATH=$PWD/bin:$PATH exec daskslurm up {shlex.join(COMMAND)}"
    job = user.batch(f"-N2 --exclusive -p spare -t {limit}", script).expect("holding")
    user.write("busy", "")  # The controller is slow to say why it has sent SIGTERM.
    # Until every node has taken the signal, Slurm shows the job as SIGNALING. Make one slow to.
    slurmd = (lab.directory / "hosts/node02/slurmd.pid").read_text().strip()
    user.kill("node02", slurmd, "STOP")
    try:
        user.sbatch("-N4 --exclusive --wrap true")
        wait_until(lambda: "pre-empted" in job.log, lambda: job.log)
        assert "JobState=SIGNALING" in (user.directory / "said").read_text(), job.log
    finally:
        user.kill("node02", slurmd, "CONT")
    job.expect("ending: True")
    assert "being pre-empted" in job.log
    assert "running" in user.run(f"daskslurm status {job.id}")
    user.run(f"daskslurm down {job.id}")


SWEEP = """
import os, time, dask.array as da
from daskslurm import resume
def simulate(seed):
    time.sleep(0 if os.path.exists("hurry") else 1.5)
    return seed * 2
results = resume.map(simulate, range(40), store="sweep")
resume.to_zarr(da.from_array(results, chunks=10), "result.zarr")
"""


@pytest.mark.concurrent
def test_time_limits(user):
    """Three jobs at once, since each must wait for a real limit."""
    user.write("sweep.py", SWEEP)
    resumed = user.up("-w node04 -t1 --requeue --open-mode=append", "--max-requeues 2 -- python sweep.py")
    resumed.expect("0 of 40 items")  # It must store an item in half a minute, so the others do not start beside it.
    expired = user.up("-w node04 -t1", COMMAND)
    extended = user.up("-w node04 -t1", COMMAND).expect("1 worker, mode")
    user.lab.login.root("scontrol", "update", f"jobid={extended.id}", "timelimit=30")

    resumed.expect("asked for requeue 1 of 2")
    user.write("hurry", "")
    start_again(resumed)
    log = resumed.wait()
    assert "sweep: 0 of 40 items are done" in log and log.count("left for the next run") == 1 and "Traceback" not in log
    assert zarr.open_array(user.directory / "result.zarr", mode="r")[:].tolist() == list(range(0, 80, 2))

    log = expired.wait(None)
    assert log.index("ending: True") < log.index("last task: 3") < log.index("the time limit was reached (exit 124)")
    assert "the time limit was reached" in user.run(f"daskslurm report {expired.id}")
    assert re.search(rf"{expired.id} +timed out", user.run("daskslurm status"))
    assert "Traceback" not in log and expired.field("JobState") == "TIMEOUT"
    assert "ending" not in extended.log and not extended.over


@pytest.mark.concurrent
def test_requeues_run_out(user):
    job = user.up("-N1 --open-mode=append", "--max-requeues 1 -- sh -c 'exit 99'").expect("requeue 1 of 1")
    start_again(job)
    assert "all 1 of --max-requeues are spent" in job.wait(99)


@pytest.mark.concurrent
def test_a_job_that_may_not_requeue_names_the_option(user):
    assert "--max-requeues does so" in user.up("-N1", "-- sh -c 'exit 99'").wait(99)


@pytest.mark.concurrent
def test_the_idle_timeout_ends_the_job_well(user):
    assert "idle for 1 s (exit 0)" in user.up("-N1", "--idle-timeout 1").wait()
    user.assert_nothing_left()


@pytest.mark.concurrent
def test_the_idle_timeout_spares_a_command(user):
    flags = "--idle-timeout 0.1 --set distributed.scheduler.idle-timeout=100ms"
    assert "\ndone\n" in user.up("-N1", f"{flags} -- sh -c 'sleep 1.5; echo done'").wait()


@pytest.mark.concurrent
def test_a_command_may_shut_the_cluster_down_and_go_on(user):
    code = "import distributed, time; distributed.Client().shutdown(); time.sleep(1); print('went on')"
    assert "went on" in user.up("-N2", ["--", "python", "-c", code]).wait()
