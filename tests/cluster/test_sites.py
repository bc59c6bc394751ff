"""At centres whose rules differ from the lab's."""

import json
import operator
import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import reduce

import pytest

from tests.cluster.test_up import threads_by_host
from tests.lab import sites
from tests.lab.hosts import HAS_CGROUPS, wait_until
from tests.lab.sites import SITES
from tests.lab.user import Job, found

pytestmark = pytest.mark.slurm
GIB = 2**30
NEWER_SLURM = "one-oom-kills-the-step"
STRICT = ("mem-is-refused", "new-jobs-need-an-account", "clean-environment", "private-nodes", "no-disk")


@pytest.fixture
def at(lab, user):
    with ExitStack() as stack:

        def enter(*names):
            site = reduce(operator.or_, map(SITES.get, names))
            stack.enter_context(sites.at(lab, site))
            stack.callback(user.leave)
            user.env |= site.variables

        yield enter


@pytest.mark.parametrize(
    "names",
    [STRICT, *(pytest.param((name,), marks=pytest.mark.long) for name in SITES if name != NEWER_SLURM)],
    ids="+".join,
)
def test_the_main_job_and_the_verbs(at, user, names):
    at(*names)
    log = user.sbatch("--export=ALL -N2 sbatch/tcp.sh python describe.py").wait()
    assert set(threads_by_host(log)) == {"node01", "node02"}
    command = "python describe.py my.key"
    output = user.run(f"daskslurm submit -N2 -t 10 --exclusive -- {command}", env={"DASK_MY__KEY": "kept"})
    assert {worker["my.key"] for worker in found(output)["workers"].values()} == {"kept"}
    job = Job(user, re.search(r"submitted job (\d+)", user.run("daskslurm submit -N2"))[1])
    assert json.loads(user.run(f"daskslurm status --json {job.id}"))["state"] == "running"
    assert user.run("daskslurm exec -- hostname") == "node01: node01\nnode02: node02\n"
    user.run("daskslurm down")
    job.wait()


@pytest.mark.parametrize(
    "names",
    [STRICT, *(pytest.param((name,), marks=pytest.mark.long) for name in SITES if name != NEWER_SLURM)],
    ids="+".join,
)
def test_a_further_job_is_accepted_where_the_first_was(at, user, names):
    at(*names)
    wait = "import distributed; distributed.Client().wait_for_workers(2, timeout=60)"
    log = user.run(["daskslurm", "submit", "-t10", "--workers-per-node=1", "--adapt=2:2", "--", "python", "-c", wait])
    assert "has joined group default" in log and "has not joined" not in log, log


def test_whole_nodes_with_little_of_their_memory_are_warned_of(at, user):
    at("little-memory-by-default")
    warning = "holds whole nodes, but only 1 GiB of the 4 GiB of each; pass --mem=0"
    assert warning in user.sbatch("sbatch/tcp.sh true").wait()
    assert "warning" not in user.up("-N1", "--dry-run").wait() + user.up("-N1 -c4 --mem=0", "--dry-run").wait()


@pytest.mark.long
def test_with_private_nodes_each_gives_its_gpus_and_memory(at, user):
    at("private-nodes")
    for options in ("-N2 --gpus-per-node=2", "-N2 --gpus=4", "-N2 -n2 --gpus-per-task=2"):
        job = user.up(f"{options} --mem=2G", "--device cpu -- python describe.py $SLURM_GPUS_ON_NODE")
        workers = found(job.wait())["workers"].values()
        assert [worker["$SLURM_GPUS_ON_NODE"] for worker in workers] == ["2", "2"], options
        assert GIB < max(worker["memory"] for worker in workers) < 2 * GIB


def test_nomultithread_gives_a_thread_for_each_core(at, user):
    at("two-threads-a-core")
    for options, env, workers in (
        ("", {}, 3),
        ("--hint=nomultithread", {}, 2),
        ("", {"SLURM_HINT": "nomultithread"}, 2),
    ):
        assert f"1 node, {workers} workers" in user.up(f"-N1 --exclusive {options}", "--dry-run", env).wait()


@pytest.mark.long
def test_where_memory_is_not_tracked_a_job_takes_its_cpus_share(at, user):
    at("memory-is-not-tracked")

    def memory(options, flags=""):
        return found(user.up(options, f"{flags} -- python describe.py").wait())["workers"]["node02-0"]["memory"]

    assert 3.5 < memory("-N2 -c4", "--workers-per-node 1") / memory("-N2") < 5
    assert GIB < memory("-N2 --mem=2G") < 2 * GIB
    assert memory("-N2", "--memory-limit 3GiB") == 3 * GIB


def test_down_while_the_nodes_boot(at, lab, user):
    at("nodes-boot-on-demand")
    booting = lab.conf.with_name("booting")
    booting.touch()
    try:
        job = Job(user, user.run("daskslurm submit --detach").strip())
        wait_until(lambda: "CONFIGURING" in user.run("squeue --me -h -o %T"), "the job to get its nodes")
        assert "its nodes are booting" in user.run(f"daskslurm status {job.id}")
        assert "is cancelled" in user.run("daskslurm down", deadline=30)
    finally:
        booting.unlink()
    wait_until(lambda: job.field("JobState") == "CANCELLED", "the cancellation")


def test_without_a_disk_nothing_is_spilled_to_memory(at, user, alter):
    at("no-disk")
    lab = user.lab.directory  # it stays writable, inside a /var/tmp that is not
    read_only = f"mount --bind {lab} {lab}; mount --rbind /var/tmp /var/tmp; mount -o remount,bind,ro /var/tmp"
    alter("node01", read_only, f"umount --lazy /var/tmp; umount --lazy {lab}")
    key = "distributed.worker.memory.spill"
    worker = found(user.up("-N1 -w node01", f"-- python describe.py {key}").wait())["workers"]["node01-0"]
    assert worker["spill"].startswith(str(user.directory)) and worker[key] == 0.7
    log = user.batch("-N1 -w node01", f"cd /; daskslurm up -- python {user.directory}/describe.py {key}").wait()
    assert found(log)["workers"]["node01-0"][key] is False and "spilling is off" in log


def test_nodes_without_the_home_get_the_fix_and_work_with_it(user, alter):
    hidden = user.write("home/.profile", "").parent
    os.chown(hidden, user.uid, user.uid)
    for node in user.lab.nodes:
        alter(node.name, f"mount -t tmpfs -o ro tmpfs {hidden}", f"umount {hidden}")
    env = {"HOME": hidden, "DASKSLURM_HOME": ""}
    assert "set DASKSLURM_HOME" in user.run("daskslurm submit -N2 -- true", status=69, env=env)
    user.run("daskslurm submit -N2 -- python describe.py", env={"HOME": hidden})


@pytest.mark.concurrent
def test_nodes_of_another_architecture_need_their_own_python(user):
    submit = "setarch linux32 daskslurm submit"
    refusal = user.run(f"{submit} -- true", status=2)
    assert f"the nodes are {os.uname().machine}" in refusal and "--setup" in refusal and "submitted" not in refusal
    user.write("env/python", f'#!/bin/sh\necho their python\nexec {sys.executable} "$@"\n', 0o755)
    assert "\ntheir python\n" in user.run(f"{submit} --setup 'PATH=$PWD/env:$PATH' -- true")


def test_a_worker_that_the_kernel_kills_for_memory_leaves_the_step_alone(at, user):
    if not HAS_CGROUPS or int(re.search(r"\d+", user.run("srun --version"))[0]) < 24:
        pytest.skip("needs memory cgroups, and Slurm 24.11")
    at("one-oom-kills-the-step")
    code = "import distributed; c = distributed.Client(); print(repr(c.submit(lambda: b'x' * 2**32).exception())[:12])"
    flags = ["--memory-limit=0", "--set=distributed.scheduler.allowed-failures=0", "--", "python", "-c", code]
    assert "\nKilledWorker\n" in user.up("-N1 --mem=1G", flags).wait()


def test_clients_come_in_on_the_public_interface(user, alter, firewall, lab):
    lab.plug(lab.login, "ib0", "10.78.0.250")
    alter("login", "true", "ip link delete ib0")
    firewall("node01", "ip saddr 10.77.0.250 tcp dport > 10000 tcp flags & (syn | ack) == syn reject with tcp reset")
    connect = "import daskslurm; print(daskslurm.connect(%s, timeout=%d).submit(abs, -77).result())"
    job = user.up("-N1").ready()
    assert "--public-interface" in user.python(connect % (job.id, 2), status=1)
    job = user.up("-N1 -w node01", "--public-interface 10.78.0.0/24").ready()
    assert "http://10.78.0.1:" in job.log and user.python(connect % (job.id, 30)) == "77\n"
    assert "no interface eth9" in user.up("-N1", "--public-interface eth9").wait(69)


@pytest.mark.long
def test_a_job_starts_though_the_controller_does_not_answer(at, lab, user):
    at("impatient-clients")
    gate = "touch {0}-waits; until [ -e {0}-goes ]; do sleep 0.1; done"
    user.write("bin/srun", f'#!/bin/sh\n{gate.format("srun")}\nexec /usr/bin/srun "$@"\n', 0o755)
    job = user.batch("-N2", f"{gate.format('up')}; PATH=$PWD/bin:$PATH exec daskslurm up -- true")
    for program in ("up", "srun"):
        wait_until((user.directory / f"{program}-waits").exists, lambda: job.log)
        with sites.frozen_controller(lab):
            user.write(f"{program}-goes", "")
            time.sleep(6)
    assert "waiting for Slurm's controller" in job.wait()


def test_a_submission_whose_answer_is_lost_is_followed_and_not_repeated(at, lab, user):
    at("impatient-clients")
    gate = "touch waits; until [ -e goes ]; do sleep 0.1; done"
    user.write("bin/sbatch", f'#!/bin/sh\n{gate}\nexec /usr/bin/sbatch "$@"\n', 0o755)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(user.run, ["sh", "-c", "PATH=$PWD/bin:$PATH daskslurm submit -J once -- echo it ran"])
        wait_until((user.directory / "waits").exists, "sbatch")
        with sites.frozen_controller(lab):
            user.write("goes", "")
            time.sleep(5)
        assert "\nit ran\n" in running.result()
    assert len(user.run("squeue -h -t all -n once").splitlines()) == 1


@pytest.mark.concurrent
def test_an_interrupt_during_sbatch_leaves_no_job(user):
    user.write(
        "bin/sbatch", '#!/bin/sh\n/usr/bin/sbatch "$@" >/dev/null; echo accepted >/dev/tty; exec sleep 60\n', 0o755
    )
    terminal = user.terminal(["sh", "-c", "PATH=$PWD/bin:$PATH exec daskslurm submit --sbatch-arg=--hold"])
    terminal.expect("accepted")
    terminal.type("\x03")
    terminal.wait(130)
    assert user.run("squeue --me -h") == ""
