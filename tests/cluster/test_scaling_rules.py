"""Further jobs under Slurm's real rules: filters, outages, suspension, and jobs that users submit themselves."""

import json
import shutil
import time
from contextlib import ExitStack

import pytest

from tests.cluster.test_scaling import assert_no_job_is_left, jobs_in, status
from tests.lab import sites
from tests.lab.hosts import wait_until
from tests.lab.sites import SITES, Site
from tests.lab.user import Job

pytestmark = pytest.mark.slurm
REWRITES_PARTITION = Site(
    {"Licenses": "matlab:9"},
    cli_filter="""
    if options["type"] == "sbatch" then
        if options["partition"] == "spare" then return refuse("do not name this partition") end
        if options["partition"] == nil or options["partition"] == "regular" then options["partition"] = "spare" end
    end
    """,
)


@pytest.fixture
def at(lab, user):
    with ExitStack() as stack:

        def enter(site):
            stack.enter_context(sites.at(lab, site))
            stack.callback(user.leave)

        yield enter


@pytest.fixture
def partition(lab):
    yield lambda *changes: lab.login.root("scontrol", "update", "partition=spare", *changes)
    lab.login.root("scontrol", "update", "partition=spare", "state=up", "maxtime=infinite")


def further_job(user, first, nodes=2):
    user.run(f"daskslurm scale {first.id} --nodes {nodes}")
    return jobs_in(user, first, "running", nodes - 1)[-1]


@pytest.mark.parametrize(
    "start", ["script", *(pytest.param(one, marks=pytest.mark.long) for one in ("submit", "line"))]
)
def test_a_further_job_asks_for_what_the_user_did(at, user, start):
    at(REWRITES_PARTITION | SITES["nodes-boot-on-demand"])
    options = "-p regular -c2 -t 7 -L matlab:2"
    env = {"SBATCH_TIMELIMIT": "99"} if start != "script" else {}
    (booting := user.lab.conf.with_name("booting")).touch()
    if start == "submit":
        job = user.run("daskslurm submit --detach -p regular -c2 -t 7 --sbatch-arg=-Lmatlab:2", env=env)
        first = Job(user, job.strip())
    elif start == "script":
        first = user.batch("", f"#SBATCH {options} --comment=kept\nexec daskslurm up", env)
    else:
        first = user.up(options, env=env)
    time.sleep(2)  # Slurm adds the time of the prolog to the job's end.
    booting.unlink()
    further = further_job(user, first.ready())
    fields = ("Partition", "NumCPUs", "TimeLimit", "Licenses", "OverSubscribe")
    assert [further.field(name) for name in fields] == [first.field(name) for name in fields]
    assert [first.field(name) for name in fields[:4]] == ["spare", "2", "00:07:00", "matlab:2"]
    assert start != "script" or further.field("Comment") == "kept"
    assert "warning" not in first.log, first.log


@pytest.mark.concurrent
def test_variables_that_the_first_job_has_overridden_stay_overridden(user):
    inherited = "SBATCH_CLUSTERS=other SBATCH_EXCLUSIVE=exclusive SBATCH_GRES=gpu:1 SBATCH_ARRAY_INX=1-3 SBATCH_WAIT=1"
    first = user.batch("-c1 --mem=1G", f"exec env {inherited} daskslurm up").ready()
    further = further_job(user, first)
    shown = user.run(f"scontrol show job {further.id}")
    assert further.field("NumCPUs") == "1" and "gpu" not in shown and "ArrayJobId" not in shown, shown


@pytest.mark.long
def test_a_group_waits_out_a_partition_that_is_drained_and_then_down(user, partition):
    first = user.up("-p spare -c1").ready()
    partition("state=drain")
    user.run("daskslurm scale --nodes 2")
    first.expect("will try again: sbatch refused it: Batch job submission failed: Required partition not available")
    partition("state=down")
    first.expect("of group default waits in the queue: PartitionDown")
    partition("state=up")
    jobs_in(user, first, "running", 1)
    assert first.log.count("warning") == 2, first.log


@pytest.mark.long
def test_a_job_is_kept_while_one_of_its_partitions_can_run_it(user, partition):
    partition("maxtime=1")
    first = user.up("-p main,spare -t 9 -w node01 --exclusive", "--workers-per-node 1").ready()
    blocker = user.sbatch("-N3 --exclusive --wrap 'sleep 600'")
    user.write("presets.yaml", "daskslurm: {presets: {both: {partition: 'main,spare'}, short: {partition: spare}}}")
    env = {"DASK_CONFIG": str(user.directory / "presets.yaml")}
    user.run("daskslurm scale --nodes 1 --group both", env=env)
    (kept,) = jobs_in(user, first, "queued", 1)
    user.run("daskslurm scale --nodes 1 --group short", env=env)
    first.expect("group short is paused")
    assert "Slurm will never start it (PartitionTimeLimit)" in first.log and kept.field("JobState") == "PENDING"
    user.run(f"scancel {blocker.id}")
    first.expect(f"job {kept.id} has joined")


@pytest.mark.concurrent
@pytest.mark.parametrize("suspended", ["further", pytest.param("first", marks=pytest.mark.long)])
def test_a_suspended_job_keeps_its_data(user, suspended):
    first = user.up("-c1 --mem=1G", "--name sea --node-timeout 10 --set distributed.scheduler.worker-ttl=12s").ready()
    further = further_job(user, first)
    connect = "import daskslurm, scaled; client = daskslurm.connect('sea'); "
    there = f"scaled.workers(client, '{further.id}')"
    user.python(f"{connect} client.publish_dataset(kept=client.scatter(7, workers={there}))")
    job = further if suspended == "further" else first
    user.lab.login.root("scontrol", "suspend", job.id)
    time.sleep(20)
    if suspended == "further":
        assert status(user, first)["jobs"][1]["reason"] == "suspended by Slurm"
        assert user.python(f"{connect} print(sum(client.gather(client.map(abs, range(9)))))").endswith("36\n")
    user.lab.login.root("scontrol", "resume", job.id)
    code = f"{connect} print(client.submit(abs, client.get_dataset('kept'), workers={there}).result(60))"
    assert user.python(code).endswith("7\n") and "lost" not in first.log, first.log
    assert [one["job"] for one in status(user, first)["jobs"]] == [first.id, further.id]


@pytest.mark.concurrent
def test_a_job_that_waits_to_join_is_shown_and_ends_with_its_cluster(user):
    def submit_to_join(name):
        return Job(user, user.run(f"daskslurm submit --detach -c1 --sbatch-arg=--hold --join {name}").strip())

    first = user.up("-c1 --mem=1G", "--name sea").ready()
    joins, waits = submit_to_join("sea"), submit_to_join(first.id)
    assert [job.id for job in jobs_in(user, first, "queued", 2)] == [joins.id, waits.id]
    user.run(f"scontrol release {joins.id}")
    jobs_in(user, first, "running", 1)
    assert len(status(user, first)["jobs"]) == 3
    user.python("import daskslurm; daskslurm.connect('sea').shutdown()")
    first.wait()
    assert_no_job_is_left(user)
    assert (joins.field("JobState"), waits.field("JobState")) == ("COMPLETED", "CANCELLED")

    user.run("daskslurm submit --detach -c1 --sbatch-arg=--hold --name lake")
    waits = submit_to_join("lake")
    assert f"job {waits.id} was in the queue to join it, and is cancelled" in user.run("daskslurm down lake")
    assert_no_job_is_left(user)


@pytest.mark.concurrent
def test_a_detached_scheduler_here_outlives_its_terminal(user):
    code = "import scaled, distributed; print('ran in', distributed.Client().submit(scaled.held_until, 'go').result())"
    user.write("job.py", code)
    terminal = user.terminal("bash --norc")
    terminal.type("daskslurm submit --scheduler here --detach --name sea -c1 --mem=1G --adapt 0:1 -- python job.py\n")
    terminal.expect("its log is")
    terminal.hang_up()
    wait_until((user.directory / "go.began").exists, "the task to start", 120)
    user.write("go", "")
    (log,) = user.state.glob("_local/*/run-1/launcher.out")
    wait_until(lambda: "(exit 0)" in log.read_text(), log.read_text, 60)
    assert "ran in" in log.read_text() and json.loads(user.run("daskslurm status --json sea"))["state"] == "ended"
    assert_no_job_is_left(user)


@pytest.mark.long
def test_compute_nodes_with_no_sbatch(user, alter):
    for node in user.lab.nodes:
        alter(node.name, f"mount --bind /dev/null {shutil.which('sbatch')}", f"umount {shutil.which('sbatch')}")
    code = "from distributed import Client; print('sum', Client().submit(sum, [1, 2]).result())"
    submit = ["daskslurm", "submit", "-c1", "--mem=1G", "--adapt=0:1"]
    refused = user.run([*submit, "--workers-per-node=0", "--", "python", "-c", code], status=1)
    assert "sbatch is not on PATH where the cluster runs" in refused and 'scheduler="here"' in refused
    assert "sum 3" in user.run([*submit, "--scheduler=here", "--", "python", "-c", code])
    assert_no_job_is_left(user)
