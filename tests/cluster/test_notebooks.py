"""`Cluster` as a notebook uses it: asynchronously, in a held job, by name, and until it ends."""

import json
import re
from importlib.util import find_spec

import pytest

from tests.lab.hosts import wait_until
from tests.lab.user import Job, found

pytestmark = pytest.mark.slurm
OPENING = "import asyncio, daskslurm, distributed, json, os, time\n"
OPENING += "def tell(value): print('FOUND', json.dumps(value), flush=True)\n"


def run(user, code, *arguments, **options):
    return user.python(OPENING + code, *arguments, **options)


def kernel(user, code, before=()):
    return user.terminal([*before, "python", "-c", OPENING + code])


@pytest.mark.concurrent
def test_it_is_a_cluster_manager_of_dasks_in_both_ways(user):
    code = """
async def main():
    async with daskslurm.Cluster(nodes=2, nodelist="node[01-02]", time="10", asynchronous=True) as cluster:
        assert isinstance(cluster, distributed.deploy.Cluster) and await cluster is cluster
        assert "#SBATCH --nodes=2" in cluster.job_script() and len(cluster.scheduler_info["workers"]) == 2
        async with distributed.Client(cluster, asynchronous=True) as client:
            await client.wait_for_workers(2)
            assert await client.submit(abs, -1) == 1 and "node02" in await cluster.get_logs()
        plain = await asyncio.to_thread(daskslurm.Cluster.from_name, cluster.name)
        async with distributed.Client(plain, asynchronous=True) as client:
            await client.wait_for_workers(2)
            assert await client.submit(abs, -2) == 2
        links = set(__import__("re").findall(r'href="(.*?)"', plain._repr_html_()))
        assert links == {cluster.dashboard_link} and "--nodes=2" in plain.job_script()
        try:
            await cluster.wait_for_workers(3, timeout=0.5)
        except TimeoutError as error:
            tell([cluster.job_id, str(error)])
        await plain.close()
        assert cluster.status.name == "running"
    assert "closed" in repr(cluster) and "closed" in repr(plain) and not cluster.scheduler_info["workers"]
    try:
        await asyncio.wait_for(daskslurm.Cluster(sbatch_arg="--hold", asynchronous=True), 1)
    except TimeoutError:
        os.system("squeue --me -ht PENDING")
asyncio.run(main())
"""
    output = run(user, code)
    job_id, error = found(output)
    assert "2/3" in error and output.count("\n") == 1 and "(exit 0)" in Job(user, job_id).wait()


@pytest.mark.concurrent
def test_a_named_job_keeps_its_place_and_its_data_across_kernels(user):
    cell = "cluster = daskslurm.Cluster(name='ocean', shutdown_on_close=False, nodes=2, sbatch_arg='--hold',"
    cell += " nodelist='node[01-02]')\n"
    first, second = (kernel(user, cell + "tell(cluster.job_id)") for _ in range(2))
    for one in (first, second):
        one.expect("in the queue (JobHeldUser)")
    first.type("\x03")
    first.expect("KeyboardInterrupt")
    job = Job(user, *user.run("squeue --me -ho %i").split())
    assert "belongs to the live cluster" in user.run("daskslurm submit --name ocean", status=2)
    user.run(f"scontrol release {job.id}")
    assert found(second.wait()) == job.id and f"job {job.id}: ready" in second.shown

    run(user, cell + "client = cluster.get_client(); client.publish_dataset(x=client.scatter(42)); cluster.close()")
    read = "import distributed; print(distributed.Client().get_dataset('x').result(), 'is kept'); exit(3)"
    assert "42 is kept" in user.run(["daskslurm", "run", "ocean", "--", "python", "-c", read], status=3)
    output = run(user, cell.replace("nodes=2", "nodes=3, env={'A': 'secret'}") + "tell(cluster.job_id)")
    assert found(output) == job.id and "another env; nodes='2', not '3'" in output and "secret" not in output
    assert user.run("daskslurm exec ocean -- echo hi") == "node[01-02]: hi\n"
    assert re.search(rf"{job.id} +running .* ocean", user.run("daskslurm status"))
    assert "nor the name of a cluster" in user.run("daskslurm run sea -- true", status=2)
    run(user, "daskslurm.Cluster.from_name('ocean').shutdown()")
    assert "(exit 0)" in job.wait() and "stopping" in user.run("daskslurm logs ocean")
    assert "has ended" in run(user, "daskslurm.Cluster.from_name('ocean')", status=1)
    assert user.run("daskslurm submit --name ocean --detach --sbatch-arg=--hold").strip() != job.id
    assert "is cancelled" in user.run("daskslurm down ocean")


def test_a_notebook_that_is_one_task_of_a_job_gets_all_of_it(user):
    code = """
def workers(cluster):
    return {one["name"]: one["memory_limit"] for one in cluster.scheduler_info["workers"].values()}
cluster = daskslurm.Cluster(allocation="current")
cluster = daskslurm.Cluster(allocation="current")  # the cell again: the first object must not take it along
assert cluster.get_client().submit(abs, -1).result() == 1
seen = workers(cluster)
cluster.close()
os.system("daskslurm up --dry-run")
os.system("script -qec 'daskslurm up --dry-run' /dev/null")
for _ in range(2):
    try:
        daskslurm.Cluster(partition="nowhere")
    except daskslurm.DaskSlurmError:
        pass
cluster = daskslurm.Cluster(allocation="current")
tell(seen)
os.kill(os.getpid(), 9)
"""
    user.write("notebook.py", OPENING + code)
    job = user.batch(
        "-N3 -c4 --mem=3G", "srun -N1 -n1 -w $(scontrol show hostnames | tail -1) python notebook.py; sleep 99"
    )
    workers = found(job.expect("FOUND").log)
    on = {node: [limit for name, limit in workers.items() if name.startswith(node)] for node in ("node02", "node03")}
    assert "node01-0" in workers and (len(on["node02"]), len(on["node03"])) == (4, 3)
    assert sum(on["node03"]) < sum(on["node02"]) - 3 * 2**27
    assert "leaves node[01-02] unused" in job.log and "3 nodes, 11 workers" in job.log
    assert job.log.count("is queueing another") == 1 and "Warning" not in job.log

    def state():
        return json.loads(user.run(f"daskslurm status --json {job.id}"))["state"]

    # As Slurm clears the kernel's step, srun's helper sometimes outlives srun, and then kills the agents at once.
    wait_until(lambda: state() in ("ended", "killed"), lambda: f"the killed kernel's cluster to stop; it is {state()}")
    run(user, f"daskslurm.Cluster(allocation={job.id}, name='held', shutdown_on_close=False).close()")
    assert "11 workers on 3 nodes" in run(user, "print(c := daskslurm.Cluster.from_name('held')); c.shutdown()")
    assert state() == "ended" and job.field("JobState") == "RUNNING"


@pytest.mark.parametrize(
    ("options", "down"), [("-N1", False), ("-N1", True), pytest.param("-N1 : -N1", False, marks=pytest.mark.long)]
)
@pytest.mark.concurrent
def test_a_held_job_gets_another_cluster_after_one_was_killed_with_its_launcher(user, options, down):
    job = user.batch(options, "sleep 300")
    wait_until(lambda: job.field("JobState") == "RUNNING", "the job to start")
    start = f"c = daskslurm.Cluster(allocation={job.id}, name='held', shutdown_on_close=False)\n"
    start += "tell([c.scheduler_address, c.get_client().submit(abs, -1).result()])"
    killed, _ = found(run(user, start))
    (launcher,) = user.pids("login", "daskslurm.cli.background")
    user.kill("login", launcher, "STOP")
    user.run(f"scancel --signal=KILL {job.id}.{job.record('contact')['step']}")
    wait_until(lambda: not user.pids("login", "^srun"), "the step to end")
    user.kill("login", launcher)

    wait_until(lambda: ": killed" in user.run(f"daskslurm status {job.id}"), "the cluster to be shown as killed")
    assert "killed, with no record of its end" in user.run(f"daskslurm report {job.id}")
    assert "connect" not in user.run(f"daskslurm status {job.id}")
    assert "killed" in user.terminal(f"daskslurm top {job.id}").wait()
    assert "was killed" in user.run("daskslurm run held -- true", status=70)
    for call in ("connect", "Cluster.from_name"):
        assert f"the cluster of job {job.id} was killed" in run(user, f"daskslurm.{call}('held')", status=1)
    if down:
        assert "has stopped" in user.run(f"daskslurm down {job.id}") and not job.scheduler_file.exists()
        assert "no live cluster" in user.run("daskslurm down", status=None)
    address, result = found(run(user, start))
    assert (address != killed, result, job.field("JobState")) == (True, 1, "RUNNING")


@pytest.mark.parametrize("options", ["-w node01", "-w node01 : -w node02"])
def test_a_live_cluster_behind_a_firewall_that_refuses_is_not_taken_for_killed(firewall, user, options):
    job = user.up(options).ready()
    firewall("node01", f"ip saddr 10.77.0.250 tcp dport {job.record('contact')['port']} reject with tcp reset")
    assert json.loads(user.run(f"daskslurm status --json {job.id}"))["state"] == "unreachable"


@pytest.mark.concurrent
def test_a_held_job_gets_one_cluster_however_many_ask(user):
    job = user.batch("-N1", "sleep 99")
    wait_until(lambda: job.field("JobState") == "RUNNING", "the job to run")
    cell = f"tell(daskslurm.Cluster(allocation={job.id}, shutdown_on_close=False).scheduler_address)"
    first, second = [kernel(user, cell) for _ in range(2)]
    assert found(first.wait()) == found(second.wait()) and len(list(user.state.glob(f"lab/{job.id}/run-*"))) == 1


@pytest.mark.concurrent
def test_a_name_is_refused_to_a_second_cluster_of_the_same_job(user):
    script = "daskslurm up --name a & until daskslurm status a 2>&1 | grep -q running; do sleep 0.5; done; "
    job = user.batch("-N1", script + "daskslurm up --name a; echo second $?; wait").expect("second 2")
    assert "belongs to the live cluster" in job.log
    assert "not the nodes given here" in run(user, "daskslurm.Cluster(name='a', nodes=3).shutdown()")
    assert "(exit 0)" in job.wait()


@pytest.mark.concurrent
def test_asking_for_the_name_of_a_starting_cluster_is_not_logged_as_a_refused_caller(user):
    user.write("gate.py", "import os, time\nopen('waiting', 'w')\nwhile not os.path.exists('go'): time.sleep(0.1)")
    job = user.up("-N1", "--name a --preload gate -- true")
    wait_until((user.directory / "waiting").exists, lambda: job.log)
    assert "belongs to the live cluster" in user.run("daskslurm up --local --name a", status=2)
    user.write("go", "")
    assert "handshake" not in job.wait() + user.run(f"daskslurm logs {job.id}")


@pytest.mark.concurrent
def test_a_failed_wait_leaves_only_a_job_that_can_be_found_again(user):
    cell = "daskslurm.Cluster(name={!r}, shutdown_on_close=False, sbatch_arg='--hold', queue_timeout=1)"
    assert "is kept" not in run(user, cell.format(None), status=1) and not user.run("squeue --me -h")
    assert "is kept; `daskslurm down ocean`" in run(user, cell.format("ocean"), status=1)

    # As if Slurm had lost its state, and given an old cluster's id to this job.
    (record,) = user.state.glob(f"lab/{user.run('squeue --me -ho %i').strip()}/submission.json")
    record.write_text(re.sub(r'"created": ?[\d.]+', '"created": 1', record.read_text()))
    assert "has ended" in user.run("daskslurm down ocean", status=69) and "PD" in user.run("squeue --me -ho %t")

    # A requeue renews the time of submission too.
    job = Job(user, record.parent.name)
    user.run(f"scontrol release {job.id}")
    wait_until(lambda: job.field("JobState") == "RUNNING", "the job to run")
    user.run(f"scontrol requeuehold {job.id}")
    wait_until(lambda: job.field("JobState") == "PENDING", "the job to be requeued")
    assert "is cancelled" in user.run("daskslurm down ocean")


@pytest.mark.concurrent
def test_the_notebook_is_told_once_that_its_job_was_cancelled(user):
    code = """
cluster = daskslurm.Cluster(nodes=2)
client = distributed.Client(cluster)
client.restart()
assert client.submit(abs, -1).result() == 1
tell(cluster.job_id)
while client.status != "closed":
    time.sleep(0.1)
time.sleep(2)
import dask, pytest
with pytest.raises(daskslurm.DaskSlurmError, match="was cancelled"):
    dask.delayed(os.getpid)().compute()
assert cluster.ending()
print(cluster)
"""
    owner = kernel(user, code)
    owner.expect("FOUND")
    job = Job(user, found(owner.shown))
    code = f"client = distributed.Client(scheduler_file='{job.scheduler_file}'); tell(0)\n"
    bare = kernel(user, code + "client.submit(time.sleep, 99).result()")
    bare.expect("FOUND")
    wait_until(lambda: json.loads(user.run(f"daskslurm status --json {job.id}"))["usage"]["clients"] == 2, "a count")
    user.run(f"scancel {job.id}")
    message = f"job {job.id} was cancelled; compute() raises an error until another client is made"
    after = owner.wait().partition("FOUND")[2].splitlines()[1:]
    assert len(after) == 2 and message in after[0] and "closed" in after[1] and "worker" not in after[1], after
    assert re.search(rf"{job.id} +cancelled ", user.run("daskslurm status"))
    assert bare.wait(1).count(message) == 1
    assert re.search(
        r"1 task run.*peak scheduler memory(.|\n)*would fit +--nodes=2", user.run(f"daskslurm status {job.id}")
    )


@pytest.mark.long
def test_it_is_warned_of_the_idle_time_out_and_of_the_limit(user):
    code = """
def until(wanted):
    while cluster.ending() != wanted:
        time.sleep(0.1)
    time.sleep(1)
cluster = daskslurm.Cluster(idle_timeout=10, time="30", grace="20m", quiet=True)
client = cluster.get_client()
assert not cluster.ending()
until(True)
busy = client.submit(time.sleep, 99)
until(False)
os.system(f"scancel --batch --signal=USR1 {cluster.job_id}")
until(True)
"""
    first, second = run(user, code).splitlines()
    assert re.search(r"job \d+ reaches its idle time-out in [1-5] s; any task keeps it", first)
    assert re.search(r"job \d+ is about to end: .*USR1", second)


@pytest.mark.long
def test_it_is_warned_of_the_time_limit_and_then_told(user):
    code = "client = daskslurm.Cluster(time='1').get_client()\nwhile client.status != 'closed': time.sleep(1)"
    first, second = run(user, code, deadline=180).splitlines()
    assert re.search(r"reaches its time limit in (2\d|30) s", first) and "the time limit was reached; compute" in second


@pytest.mark.long
def test_it_is_told_of_a_job_that_left_no_record(user):
    code = "client = daskslurm.Cluster().get_client(); tell(client.cluster.job_id)\n"
    owner = kernel(user, code + "while client.status != 'closed': time.sleep(1)")
    owner.expect("FOUND")
    user.run(f"scancel --full --signal=KILL {found(owner.shown)}")
    (told,) = owner.wait().partition("FOUND")[2].splitlines()[1:]
    assert re.search(r"job \d+ (was cancelled|has ended \(FAILED\)); compute", told)


@pytest.mark.long
@pytest.mark.skipif(not find_spec("prefect_dask"), reason="needs prefect-dask")
@pytest.mark.parametrize(
    ("name", "arguments"), [("Cluster", {"mem": "3G"}), ("SLURMCluster", {"cores": 1, "memory": "3GB", "n_workers": 1})]
)
def test_as_prefects_cluster_class(user, name, arguments):
    flow = f"""
import prefect, prefect_dask, socket
runner = prefect_dask.DaskTaskRunner(cluster_class="daskslurm.{name}", cluster_kwargs={arguments})
@prefect.task
def where():
    return socket.gethostname()
@prefect.flow(task_runner=runner)
def main():
    return where.submit().result()
print("ran on", main())
"""
    user.write("flow.py", flow)
    script = "prefect server start --host login --port 4200 >prefect.log 2>&1 & trap 'kill $!; wait' EXIT; "
    script += "until (: </dev/tcp/login/4200) 2>/dev/null; do sleep 1; done; python flow.py"
    env = {"PREFECT_API_URL": "http://login:4200/api", "PREFECT_SERVER_ANALYTICS_ENABLED": "false"}
    assert "ran on node0" in user.run(["bash", "-c", script], env=env)
    assert "RUNNING" not in user.run("squeue --me -h -o %T")


def test_the_summary_sizes_the_next_job_and_logs_can_be_filtered(user):
    script = """
import distributed, logging, os, subprocess, sys, time
def talk():
    print("on stdout")
    print("on stderr", file=sys.stderr)
    subprocess.run(["echo", "from a program"])
def hog():
    held = b"x" * 700 * 2**20
    time.sleep(1)
client = distributed.Client()
held = b"x" * 200 * 2**20
client.submit(talk).result()
distributed.wait(client.submit(int, "no number"))
client.submit(hog).result()
"""
    user.write("job.py", script)
    short = user.up("-N1 --mem=1500M", "--set distributed.scheduler.allowed-failures=0 -- python job.py")
    log, usage = short.wait(1), short.record("summary")["usage"]
    assert (usage["tasks"], usage["clients"]) == (3, 1) and "restarted: 1 x ran out of memory" in log
    assert 200 * 2**20 < usage["peak_command_memory"] < 500 * 2**20 and 2**25 < usage["peak_scheduler_memory"] < 2**29
    assert "1 x ran out of memory" in user.run(f"daskslurm status {short.id}")
    assert sorted(user.run("daskslurm logs --printed").splitlines()) == [
        f"node01: {line}" for line in ("from a program", "on stderr", "on stdout")
    ]
    errors = user.run("daskslurm logs --level ERROR")
    assert "Compute Failed" in errors and "no number" in errors and not re.search("INFO|WARNING|on stdout", errors)
    assert "would fit" not in log and "ask for more --mem" in log  # Nothing shows how much would have been enough.
    assert "on node01, task hog-" in log and "failed with ValueError: " in log
    unused = user.up("-N1", "-- true").wait()
    assert "no client ever connected" in unused and "would fit" not in unused


def test_the_advice_has_room_for_the_programs_that_tasks_run(user):
    script = """
import distributed, subprocess, sys
def simulate(_):
    subprocess.run([sys.executable, "-c", "import time; held = b'x' * 650 * 2**20; time.sleep(1)"], check=True)
client = distributed.Client()
client.gather(client.map(simulate, range(3)))
"""
    user.write("job.py", script)
    flags = re.search("would fit: (.*)", user.up("-N1 -c4 --mem=0", "-- python job.py").wait())[1]
    assert re.fullmatch(r"--nodes=1 --cpus-per-task=4 --mem=[34]G --time=0:05:00", flags)
    assert "restarted" not in user.up(flags, "-- python job.py").wait()


@pytest.mark.long
def test_threads_that_wait_in_tasks_are_in_use(user):
    code = "import distributed, time; c = distributed.Client(); c.gather(c.map(time.sleep, [65] * 2, pure=False))"
    log = user.up("-N2", ["--", "python", "-c", code]).wait()
    assert "would fit: --nodes=2" in log and "mostly idle" not in log


@pytest.mark.concurrent
def test_a_cell_that_is_run_again_says_so_and_scaling_holds_no_loop_up(user):
    code = """
import subprocess
async def main():
    first = await daskslurm.Cluster(asynchronous=True)
    async with first, daskslurm.Cluster(asynchronous=True, requeue=False) as second:
        assert "Requeue=0" in subprocess.check_output(["scontrol", "show", "job", second.job_id], text=True)
        subprocess.run(["scancel", "--full", "--signal=STOP", first.job_id], check=True)
        began = time.monotonic()
        scaling = first.scale(nodes=1)
        blocked = time.monotonic() - began
        subprocess.run(["scancel", "--full", "--signal=CONT", first.job_id], check=True)
        await scaling
        tell([first.job_id, blocked])
asyncio.run(main())
"""
    output = run(user, code)
    first, blocked = found(output)
    assert output.count(f"already has a live cluster, job {first},") == 1 and blocked < 4


@pytest.mark.long
def test_every_link_of_the_dashboard_leads_somewhere(user):
    code = """
import crawl
cluster = daskslurm.Cluster(nodes=2)
held = crawl.keep_busy(cluster.get_client())
tell(crawl.crawl(cluster.dashboard_link))
"""
    statuses = found(run(user, code, deadline=240))
    assert {url: status for url, status in statuses.items() if status != 200} == {}
    for kind, least in {"worker": 2, "logs": 2, "call-stacks": 2, "call-stack": 1, "task": 3}.items():
        assert sum(url.startswith(f"info/{kind}/") for url in statuses) >= least, kind


@pytest.mark.concurrent
def test_a_commands_link_follows_the_template_and_has_no_token(user):
    code = "import distributed; c = distributed.Client(); print(c.dashboard_link); print(c._repr_html_())"
    env = {"DASK_DISTRIBUTED__DASHBOARD__LINK": "{HUB}proxy/{host}:{port}/status", "HUB": "/user/a/"}
    user.run(["daskslurm", "submit", "--nodelist=node01", "--", "python", "-c", code], env=env)
    job = Job(user, next(user.state.glob("lab/*")).name)
    ready = job.record("ready")
    link = f"/user/a/proxy/10.77.0.1:{ready['dashboard_port']}/status"
    assert f"\n{link}\n" in job.log and f"dashboard  {link} " in job.log and ready["token"] not in job.log
