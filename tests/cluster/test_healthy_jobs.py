"""Jobs that stock Dask would finish must succeed under us too.

Each case runs with short time-outs. With --long it runs with the defaults, and with trouble that outlasts them.
"""

import json
import re
import subprocess
import time
from types import SimpleNamespace

import pytest

from tests.lab.hosts import wait_until
from tests.lab.user import found

pytestmark = pytest.mark.slurm
SUCCESS = "the command succeeded (exit 0)"


@pytest.fixture
def scale(request):
    """Flags, and seconds of each kind of trouble."""
    if request.config.getoption("long"):
        return SimpleNamespace(flags="", stall=70, link=("", 20), preload=35, pause=320, restarts=1000)
    flags = "--node-timeout 4 --scheduler-option worker-ttl=5s"
    return SimpleNamespace(flags=flags, stall=8, link=("--node-timeout 12", 8), preload=7, pause=9, restarts=20)


def outlasting(user, flags, options="-N2"):
    return user.up(options, f"{flags} -- python outlast.py")


def assert_intact(user, job):
    user.write("release", "")
    log = job.wait()
    assert "intact: True" in log and SUCCESS in log and "restarting" not in log and "Traceback" not in log, log
    assert job.record("outcome")["status"] == job.record("summary")["status"] == 0
    user.assert_nothing_left()


@pytest.fixture
def disk(lab, user, tmp_path):
    """A small file system that all hosts see, and that can be frozen."""
    image, point, hosts = tmp_path / "image", user.directory / "disk", [lab.login, *lab.nodes]
    point.mkdir()
    subprocess.run(["mkfs.ext4", "-q", "-m0", "-E", f"root_owner={user.uid}:{user.uid}", image, "64M"], check=True)
    attached = subprocess.run(["losetup", "--find", "--show", image], capture_output=True, text=True, timeout=60)
    if attached.returncode:
        pytest.skip(f"this machine has no loop device: {attached.stderr}")
    device = attached.stdout.strip()
    try:
        for host in hosts:
            host.root("mount", device, point)
        yield SimpleNamespace(
            path=point,
            freeze=lambda: lab.login.root("fsfreeze", "--freeze", point),
            thaw=lambda: lab.login.root("fsfreeze", "--unfreeze", point),
        )
    finally:
        lab.login.root("fsfreeze", "--unfreeze", point, check=False)
        for host in hosts:
            host.root("umount", "--lazy", point, check=False)
        subprocess.run(["losetup", "--detach", device], check=True, timeout=60)


@pytest.mark.parametrize("stalled", ["home", pytest.param("job log", marks=pytest.mark.long)])
@pytest.mark.concurrent
def test_a_file_system_stalls_across_the_warning_and_as_the_command_ends(user, disk, scale, stalled):
    if stalled == "home":
        user.env["DASKSLURM_HOME"] = str(disk.path / "state")
    output = (disk.path if stalled == "job log" else user.directory) / "job.out"
    job = outlasting(user, scale.flags, f"-N2 -o {output}")

    def log():
        return user.run(["cat", output], status=None)

    wait_until(lambda: "holding" in log(), log, pause=0.3)
    disk.freeze()
    user.run(f"scancel --signal=USR1 --batch {job.id}")
    wait_until((user.directory / "warned").exists, "the command to hear the warning during the stall")
    time.sleep(scale.stall)
    user.write("release", "")
    wait_until((user.directory / "done").exists, "the command to finish during the stall")
    time.sleep(scale.stall)
    disk.thaw()
    wait_until(lambda: job.over, log)
    assert "intact: True" in log() and SUCCESS in log() and job.field("JobState") == "COMPLETED", log()
    assert json.loads(user.run(f"daskslurm status --json {job.id}"))["exit_status"] == 0


@pytest.mark.long
def test_the_outputs_reader_is_slow(user):
    reader = "until [ -e done ]; do sleep 0.1; done; sleep 8; grep -c ^line"
    script = f"daskslurm up -- sh -c 'yes line | head -n 30000; touch done' | ({reader})"
    assert "30000" in user.batch("-N1", script).wait().splitlines()


@pytest.mark.concurrent
def test_a_stop_signal_ends_the_wait_for_a_reader(user):
    job = user.batch("-N1", "exec daskslurm up -- sh -c 'yes line | head -n 30000' > >(sleep 600)")
    wait_until((job.directory / "run-1/outcome.json").exists, lambda: job.log)
    user.run(f"scancel --signal=INT --batch {job.id}")
    assert SUCCESS in job.wait()


@pytest.mark.concurrent
def test_the_homes_disk_fills(user, disk):
    user.env["DASKSLURM_HOME"] = str(disk.path / "state")
    job = outlasting(user, "").expect("holding")
    user.run(["sh", "-c", f"cat /dev/zero > {disk.path}/filler; sync -f {disk.path}"], status=None)
    time.sleep(2)  # the tasks print into what is left
    user.write("release", "")
    log = job.wait()
    assert "intact: True" in log and "is full, so logs are cut short" in log
    assert json.loads(user.run(f"daskslurm status --json {job.id}"))["state"] == "ended"


def test_a_link_is_down_for_less_than_the_timeout(lab, user, scale):
    flags, seconds = scale.link
    job = outlasting(user, flags).expect("holding")
    chain = "nft add chain inet down c '{ type filter hook input priority 0; }'"
    lab["node02"].shell(f"nft add table inet down; {chain}; nft add rule inet down c iifname != lo drop")
    try:
        time.sleep(seconds)
    finally:
        lab["node02"].shell("nft delete table inet down")
    time.sleep(seconds)  # past the time-out, had the silence gone on
    assert_intact(user, job)


@pytest.mark.concurrent
def test_tasks_crash_their_worker_and_the_script_copes(user):
    log = user.up("-N1", "-- python crash.py").wait()
    assert "killed: [3, 10, 17]" in log and "was killed by SIGSEGV; restarting it; it had work-3" in log
    assert re.search(r"task work-\d+ failed on node0.: KilledWorker: 4 workers died with it", log)


@pytest.mark.concurrent
def test_every_worker_dies_once_and_starts_slowly(user, scale):
    slow = f"import os, time\ndef dask_setup(worker): os.path.exists('slow') and time.sleep({scale.preload})"
    user.write("slow.py", slow)
    job = user.up("-w node[01-02]", f"{scale.flags} --worker-option preload=slow.py -- python hold.py").expect(
        "holding"
    )
    user.write("slow", "")
    for node in ("node01", "node02"):
        user.kill(node, found(job.log)[f"{node}-0"])
    user.write("release", "")
    assert "the sum is 20540" in job.wait()


@pytest.mark.concurrent
def test_waiting_tasks_with_no_worker_to_come_are_still_a_fault(user):
    code = "import distributed; c = distributed.Client()\n"
    code += "c.retire_workers(list(c.nthreads()), close_workers=True); c.submit(int).result()"
    assert "no worker is left" in user.up("-N1", ["--node-timeout=5", "--", "python", "-c", code]).wait(70)


def suspend(user, job_id, seconds):
    user.lab.login.root("scontrol", "suspend", job_id)
    try:
        time.sleep(seconds + 2)  # Slurm stops the processes 2 s after it has warned them
        return user.run(f"daskslurm status --json {job_id}")
    finally:
        user.lab.login.root("scontrol", "resume", job_id)


@pytest.mark.concurrent
def test_the_job_is_suspended(user, scale):
    job = outlasting(user, scale.flags).expect("holding")
    assert json.loads(suspend(user, job.id, scale.pause))["state"] == "suspended"
    time.sleep(2)
    assert_intact(user, job)


@pytest.mark.long
def test_the_job_is_suspended_as_it_starts_under_a_launcher_that_runs_on(request, user, scale):
    user.write("slow.py", "import os, time\ndef dask_setup(worker):\n  while not os.path.exists('go'): time.sleep(0.1)")
    seconds, flags = (scale.pause, "") if request.config.getoption("long") else (16, "--start-timeout 15")
    env = {"SLURMD_NODENAME": "login"}  # as in a notebook that is itself a job
    terminal = user.terminal(
        f"salloc -N2 daskslurm up {scale.flags} {flags} --worker-option preload=slow.py -- true", env
    )
    terminal.expect("2 workers, mode")
    suspend(user, user.run("squeue --me -h -o %A").strip(), seconds)
    user.write("go", "")
    assert SUCCESS in terminal.wait()


@pytest.mark.long
def test_the_run_directory_is_unreadable_as_the_start_timeout_passes(user):
    job = outlasting(user, "--start-timeout 10", "-N1").expect("holding")
    run = job.directory / "run-1"
    run.chmod(0)
    time.sleep(max(0, 13 - job.record("ready")["seconds"]))
    run.chmod(0o700)
    assert_intact(user, job)


@pytest.mark.long
def test_with_min_nodes_1_both_other_nodes_fall_silent(user, firewall):
    job = user.up("-N3 --no-kill", "--min-nodes 1 --node-timeout 4 -- python hold.py").expect("holding")
    for node in ("node02", "node03"):
        firewall(node, "iifname ib0 drop")
    wait_until(
        lambda: len(json.loads(user.run("daskslurm status --json"))[0]["lost_nodes"] or ()) == 2, lambda: job.log
    )
    user.write("release", "")
    assert "the sum is 20540" in job.expect(SUCCESS).log


@pytest.mark.long
def test_a_node_that_is_cut_off_under_a_bare_srun_does_not_end_the_run(user, firewall):
    script = "srun -K0 daskslurm up --min-nodes 1 --node-timeout 2 -- python hold.py"
    job = user.batch("-N2 --no-kill", script).expect("holding")
    port = job.record("contact")["port"]
    # Its link is reset, and new ones get no answer.
    firewall("node01", f"ip saddr {{ 10.77.0.2, 10.78.0.2 }} tcp dport {port} tcp flags & syn == syn drop")
    firewall(
        "node01",
        f"ip saddr {{ 10.77.0.2, 10.78.0.2 }} tcp dport {port} tcp flags & (syn | rst) == 0 reject with tcp reset",
    )
    wait_until(lambda: not user.pids("node02", "daskslurm up"), lambda: job.log)
    assert json.loads(user.run(f"daskslurm status --json {job.id}"))["state"] == "running"
    user.write("release", "")
    job.expect(SUCCESS)


def test_with_min_nodes_a_node_shares_no_network(user, alter):
    alter("node03", "ip link set ib0 down", "ip link set ib0 up")
    alter("node03", "ip address add 10.99.0.3/24 dev eth0", "ip address del 10.99.0.3/24 dev eth0")
    # It reaches the head, but its only address of its own is on a network of its own.
    alter("node02", "ip address add 10.77.0.3/32 dev ib0", "ip address del 10.77.0.3/32 dev ib0")
    alter("node02", "sysctl -q net.ipv4.conf.all.arp_ignore=1", "sysctl -q net.ipv4.conf.all.arp_ignore=0")
    log = user.up("-N3 --no-kill", "--min-nodes 2 -- true").wait()
    assert "going on without node03: no network joins node01 with all of node03" in log


@pytest.mark.long
def test_a_shortened_time_limit_gives_its_warning_within_a_minute(user):
    job = outlasting(user, "", "-N1 -t 60").expect("holding")
    user.lab.login.root("scontrol", "update", f"jobid={job.id}", "timelimit=2")
    wait_until((user.directory / "warned").exists, lambda: job.log, deadline=65)
    assert_intact(user, job)


@pytest.mark.concurrent
def test_restarts_leak_no_file(user, scale):
    flags = f"--set distributed.scheduler.allowed-failures=0 -- python restart_often.py {scale.restarts}"
    early, late = found(user.up("-N1", flags).wait(deadline=120 + scale.restarts))
    assert all(after <= before + 8 for before, after in zip(early, late, strict=True)), (early, late)
