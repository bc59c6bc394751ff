"""`up`, from every place that users start it, and what it makes of each shape of job."""

import json
import re
from collections import Counter

import pytest

from tests.lab.user import found

pytestmark = pytest.mark.slurm
MIB = 2**20


def threads_by_host(output):
    totals = Counter()
    for worker in found(output)["workers"].values():
        totals[worker["host"]] += worker["threads"]
    return dict(totals)


def received(node, interface):
    return int(node.root("cat", f"/sys/class/net/{interface}/statistics/rx_bytes"))


def test_the_main_job_merges_over_ib0_with_a_short_log(lab, user):
    before = {name: received(lab["node03"], name) for name in ("eth0", "ib0")}
    job = user.sbatch("-N4 sbatch/tcp.sh python examples/merge.py")
    log = job.wait()
    moved = {name: received(lab["node03"], name) - count for name, count in before.items()}
    assert "merged 4,000,000 rows on 15 workers" in log and "the result is correct" in log
    assert moved["ib0"] > 10_000_000 and moved["eth0"] < 200_000
    assert len(log.splitlines()) < 20 and "Traceback" not in log and "distributed." not in log
    assert log.splitlines()[-1].startswith("daskslurm: the command succeeded (exit 0)")
    assert "distributed.worker" in job.node_log("node04")
    usage = job.record("summary")["usage"]
    assert 0 < usage["cpu_use"] <= 1 and 100 * MIB < usage["peak_worker_memory"] < usage["worker_memory_limit"]
    assert re.search(r"summary: [\d.]+ s to start, .* CPU \d+% of 15 threads, peak worker memory", log)
    user.assert_nothing_left()


@pytest.mark.concurrent
def test_workers_are_fitted_and_set_up(user):
    script = (
        "ulimit -Sn 256; ulimit -Sl 64; exec daskslurm up -- python describe.py '$OMP_NUM_THREADS' '$NUMBA_NUM_THREADS'"
    )
    log = user.batch("-w node[01-02] -c3 --mem=3G", script, env={"OMP_NUM_THREADS": "64"}).wait()
    assert threads_by_host(log) == {"node01": 2, "node02": 3}
    workers = found(log)["workers"].values()
    for host, most in (("node01", 2048 * MIB), ("node02", 3072 * MIB)):
        assert 0.9 * most < sum(one["memory"] for one in workers if one["host"] == host) <= most
    for worker in workers:
        assert worker["nanny"] and worker["address"].startswith("tcp+daskslurm://10.78.0.")
        assert worker["$OMP_NUM_THREADS"] == worker["$NUMBA_NUM_THREADS"] == "1"
        assert worker["spill"].startswith("/tmp/daskslurm-") and worker["spill_mode"] == 0o700
        assert all(soft == hard for soft, hard in worker["limits"])
    assert found(log)["command"]["host"] == found(log)["scheduler"]["host"] == "node01"


@pytest.mark.parametrize(
    ("options", "threads"),
    [
        pytest.param("-N1 -c1 --mem=1G", {"node01": 1}, marks=pytest.mark.long),
        ("-N2 -n5 -m block", {"node01": 3, "node02": 1}),
        pytest.param("-N2 --ntasks-per-gpu=2 --gpus=2", {"node01": 2, "node02": 2}, marks=pytest.mark.long),
        ("-N2 -c2 --export=NONE", {"node01": 2, "node02": 2}),
        ("-N1 -c1 --mem=1G : -N2 -c2 --mem=2G", {"node01": 1, "node02": 2, "node03": 2}),
    ],
)
def test_each_node_gives_its_own_share(user, options, threads):
    path = user.run("printenv PATH").strip()
    job = user.batch(options, f"export PATH={path}; exec daskslurm up --device cpu -- python describe.py")
    log = job.wait()
    assert sorted(threads_by_host(log).values()) == sorted(threads.values())


@pytest.mark.concurrent
def test_array_tasks_share_a_node_and_keep_their_variables(user):
    job = user.up("--array=1-2 -N1 -w node02 -c2 -o task-%a.out", "-- python describe.py $SLURM_ARRAY_TASK_ID")
    user.run(["timeout", "100", "sh", "-c", "while squeue --me -h | grep -q .; do sleep 0.2; done"])
    for index in "12":
        log = (user.directory / f"task-{index}.out").read_text()
        assert threads_by_host(log) == {"node02": 2} and "(exit 0)" in log
        assert found(log)["command"]["$SLURM_ARRAY_TASK_ID"] == index
    assert len(list(job.directory.parent.iterdir())) == 2


@pytest.mark.concurrent
def test_from_salloc_the_command_keeps_its_streams(user):
    command = "daskslurm up -- sh -c 'read line; echo out $line; echo err >&2' >out 2>err <<<hello"
    user.run(["salloc", "-N2", "bash", "-c", command])
    assert (user.directory / "out").read_text() == "out hello\n"
    assert "\nerr\n" in (user.directory / "err").read_text()


@pytest.mark.parametrize("typed", [True, pytest.param(False, marks=pytest.mark.long)])
@pytest.mark.concurrent
def test_from_srun_pty(user, typed):
    up = "daskslurm up -- python describe.py"
    terminal = user.terminal(f"srun -N2 -w node[01-02] -c2 --pty {'bash --norc' if typed else up}")
    if typed:
        terminal.expect("bash-")
        terminal.type(f"{up}; exit\n")
    assert threads_by_host(terminal.wait()) == {"node01": 2, "node02": 2}


@pytest.mark.concurrent
def test_as_tasks_of_srun_without_any_slurm_command(user):
    only_ours = user.run("printenv PATH").split(":")[0]
    task = f"env PATH={only_ours} daskslurm up -- python describe.py"
    output = user.run(f"srun -N3 -w node[01-03] --ntasks-per-node=2 {task}")
    assert threads_by_host(output) == {"node01": 2, "node02": 2, "node03": 2}
    assert output.count("ready in") == 1 and "warning" not in output
    user.assert_nothing_left()


@pytest.mark.concurrent
def test_as_tasks_of_a_heterogeneous_step(user):
    script = "srun --het-group=0,1 daskslurm up -- python describe.py"
    workers = found(user.batch("-N1 -c1 --mem=1G : -N1 -c1 --mem=3G", script).wait())["workers"].values()
    small, large = sorted(worker["memory"] for worker in workers)
    assert small == 512 * MIB and 2800 * MIB < large < 3072 * MIB


@pytest.mark.concurrent
def test_tasks_in_containers_that_hide_their_ancestors(user):
    container = "unshare --user --map-current-user --pid --fork --mount-proc --cgroup"
    if user.run(f"{container} echo allowed", status=None) != "allowed\n":
        pytest.skip("this kernel gives users no namespaces")
    assert "2 workers on 2 nodes" in user.run(f"srun -N2 {container} daskslurm up -- true")


@pytest.mark.concurrent
def test_surplus_tasks_that_hold_cpus_are_warned_of(user):
    output = user.run("srun -N1 -n2 taskset -c 0 daskslurm up --device cpu --dry-run")
    assert "only 1 of 2 CPUs are within reach; start it with `srun --ntasks-per-node=1" in output


@pytest.mark.concurrent
def test_modules_beside_the_script_and_in_the_directory_import_on_workers(user):
    user.write("near.py", "def where(): return 'working directory'")
    user.write("app/beside.py", "def where(): return 'beside'")
    script = "import beside, distributed; c = distributed.Client()\n"
    script += "print(c.submit(beside.where).result(), c.submit(lambda: __import__('near').where()).result())"
    user.write("app/main.py", script)
    assert "\nbeside working directory\n" in user.up("-N2", "-- python app/main.py").wait()


@pytest.mark.concurrent
def test_output_is_unbuffered_and_unprefixed(user):
    job = user.up("-N1", ["--", "python", "-c", "import time; print('first'); time.sleep(100)"])
    job.expect("\nfirst\n")
    assert not job.over


@pytest.mark.concurrent
def test_settings_reach_their_roles_as_typed(user):
    odd = """a b 'c' "d" e=f $(touch pwned) `id` \\ é;"""
    user.write(
        "site.yaml", "daskslurm:\n  worker_env: {FROM: yaml}\n  scheduler-set: {my: {key: yaml}}\nmy:\n  own: 7\n"
    )
    flags = ["--config=site.yaml", f"--env=ALL={odd}", f"--set=my.all={odd}", "--scheduler-env=FROM=flag"]
    flags += ["--worker-set=my.key=0.5", "--worker-option=resources={'R': 2}", "--scheduler-option=worker-ttl=77s"]
    names = ["$ALL", "$FROM", "my.all", "my.key", "my.own"]
    log = user.up(
        "-w node[01-02]", [*flags, "--", "python", "describe.py", *names], env={"DASK_MY__ALL": "beaten"}
    ).wait()
    roles = found(log)
    expected = {"scheduler": ("flag", "yaml"), "command": (None, None), "node02-0": ("yaml", 0.5)}
    for name, (variable, key) in expected.items():
        role = (roles | roles["workers"])[name]
        assert [role[name] for name in names] == [odd, variable, odd, key, 7]
    assert roles["workers"]["node02-0"]["resources"] == {"R": 2} and roles["scheduler"]["worker_ttl"] == 77
    assert not (user.directory / "pwned").exists()


@pytest.mark.concurrent
def test_dry_run_prints_each_role_and_starts_nothing(user):
    flags = "--scheduler-set distributed.y=1 --set x.pin=98765 --set x.z=secret --env UCX_TLS=all"
    output = user.run(f"salloc -w node[01-02] daskslurm up --dry-run --worker-env A=secret {flags} -- touch ran")
    scheduler, workers, command = re.split(r"^(?:scheduler|workers|command) on .*$", output, flags=re.MULTILINE)[1:]
    assert "distributed.y=1" in scheduler and "A=(hidden)" in workers and " A=" not in scheduler + command
    assert "secret" not in output and "98765" not in output and "UCX_TLS=all" in command
    assert "workers on node[01-02]" in output and not (user.directory / "ran").exists()
    assert not any(log.read_text().count("distributed") for log in user.state.glob("lab/*/run-1/*.log"))


def test_without_a_command_it_serves_and_publishes_a_dask_scheduler_file(user):
    job = user.sbatch("sbatch/tcp.sh").ready()
    assert f"Client(scheduler_file='{job.scheduler_file}')" in job.log
    published = json.loads(job.scheduler_file.read_text())
    assert published["type"] == "Scheduler" and published["address"].startswith("tcp+daskslurm://10.77.0.1:")


@pytest.mark.concurrent
def test_a_spill_directory_in_memory_is_warned_of_and_removed(user):
    log = user.up("-N1", "--local-directory /dev/shm -- true").wait()
    assert "/dev/shm is on tmpfs, so spilling frees no memory" in log
    user.assert_nothing_left()


def test_ib_is_refused_without_an_rdma_port(user):
    log = user.sbatch("sbatch/ib.sh true").wait(69)
    assert "failed on node[01-02] while checking nodes (exit 69)" in log
    assert "no active RDMA port: there is no RDMA device" in log and "--mode tcp" in log


def test_nvlink_is_refused_without_a_gpu(user):
    assert "mode nvlink needs a GPU" in user.sbatch("sbatch/nvlink.sh true").wait(69)
