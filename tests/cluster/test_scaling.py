"""Jobs that join and leave: `scale`, `adapt`, groups and `--join`."""

import json
import textwrap

import pytest

from tests.lab.hosts import wait_until
from tests.lab.user import Job

pytestmark = pytest.mark.slurm
PRESETS = """
daskslurm:
  presets:
    big: {cpus-per-task: 2, mem: 2G, nodes: 2}
    gpu: {cpus-per-task: 2, mem: 3G, gpus-per-node: 2}
    broken: {cpus-per-task: 1, preload: no_such_module}
    nowhere: {partition: absent}
    spare: {partition: spare, exclusive: true, workers-per-node: 1}
"""
PRELUDE = """
import os, subprocess, time
import dask, pytest
from distributed import Client, wait
from daskslurm import Cluster
from scaled import *
"""


@pytest.fixture
def presets(user):
    user.env["DASK_CONFIG"] = str(user.write("presets.yaml", PRESETS))


def notebook(user, code, **options):
    return user.run(["python", user.write("notebook.py", PRELUDE + textwrap.dedent(code))], **options)


def status(user, job):
    return json.loads(user.run(f"daskslurm status --json {job.id}"))


def jobs_in(user, first, state, count):
    found = []

    def are_there():
        found[:] = [Job(user, job["job"]) for job in status(user, first)["jobs"][1:] if job["state"] == state]
        return len(found) == count

    wait_until(are_there, lambda: f"{count} jobs {state}:\n{first.log}", pause=0.2)
    return found


def assert_no_job_is_left(user, deadline=20):
    wait_until(lambda: not user.run("squeue --me -h"), lambda: user.run("squeue --me"), deadline, pause=0.2)
    user.assert_nothing_left()


def test_scaling_from_the_command_line_and_the_verbs_cover_every_job(user):
    first = user.up("-N1 -c2 --mem=1500M -t 30").ready()
    assert status(user, first)["jobs"] == []
    assert "is to have 3 nodes" in user.run("daskslurm scale --nodes 3")
    further = jobs_in(user, first, "running", 2)
    assert [(job.field("NumCPUs"), job.field("MinMemoryNode")) for job in further] == [("2", "1500M")] * 2
    assert further[0].field("NodeList") == first.field("NodeList")  # two jobs on one host
    labels = [f"{job.field('NodeList')}@{job.id}" for job in further]
    shown = user.run(f"daskslurm status {first.id}")
    assert all(f"\n{job.id} " in shown for job in (first, *further)) and "workers    5" in shown, shown
    assert [one["job"] for one in json.loads(user.run("daskslurm status --json"))] == [first.id]
    assert status(user, further[0])["part_of"] == first.id
    assert f"name job {first.id}" in user.run(f"daskslurm scale {further[0].id} --nodes 2", status=2)
    printed = user.run("daskslurm exec -- sh -c 'echo $SLURM_JOB_ID'")
    assert all(f"{label}: {job.id}" in printed for label, job in zip(labels, further, strict=True)), printed
    assert all(f"{label}: " in user.run("daskslurm logs") for label in labels)
    user.run("daskslurm attach")
    assert set(user.run("tmux list-panes -a -F '#{@node}'").split()) == {first.field("NodeList"), *labels}
    user.run("tmux kill-server")

    user.run("daskslurm scale --nodes 12")
    running = jobs_in(user, first, "running", 7)
    queued = jobs_in(user, first, "queued", 4)
    wait_until(lambda: {"Resources", "Priority"} & {job["reason"] for job in status(user, first)["jobs"]}, "a reason")
    user.run("daskslurm scale --nodes 8")
    wait_until(lambda: all(job.field("JobState") == "CANCELLED" for job in queued), "the queued jobs to go")
    assert all(job.field("JobState") == "RUNNING" for job in running)
    user.run("daskslurm down")
    log = first.wait()
    assert_no_job_is_left(user)
    assert {job.field("JobState") for job in running} == {"COMPLETED"}
    assert "7 further jobs" in log and "warning" not in log and "would fit" not in log, log


@pytest.mark.concurrent
def test_shrinking_keeps_scattered_data_running_tasks_and_results(user):
    notebook(
        user,
        """
        with Cluster(cpus_per_task=1, mem="2G") as cluster, Client(cluster) as client:
            cluster.scale(2)
            client.wait_for_workers(2)
            first, job = jobs(cluster)
            there = dict(workers=workers(client, job))
            data = client.scatter(list(range(20)), **there)
            done = client.map(noted, range(10), allow_other_workers=True, **there)
            wait(done)
            running = client.submit(held_until, "go", allow_other_workers=True, **there)
            until(lambda: lines("go.began"))
            waiting = client.map(noted, range(10, 15), allow_other_workers=True, **there)
            with pytest.warns(UserWarning, match="never scaled away"):
                cluster.scale(0)
            wait(waiting, timeout=30)
            assert jobs(cluster, "draining") == [job]
            open("go", "w").close()
            until(lambda: slurm_state(job) == "COMPLETED")
            assert running.result() == job and client.gather(data) == list(range(20))
            assert client.gather(done + waiting) == sorted(map(int, lines("ran"))) == list(range(15))
        """,
    )
    assert_no_job_is_left(user)


@pytest.mark.concurrent
def test_a_job_stays_while_the_rest_have_no_room_for_its_data(user):
    printed = notebook(
        user,
        """
        import numpy
        with Cluster(cpus_per_task=1, mem="2G", memory_limit="600MB") as cluster, Client(cluster) as client:
            cluster.scale(nodes=2)
            client.wait_for_workers(2)
            first, job = jobs(cluster)
            known = client.scheduler_info()["workers"]
            data = [client.submit(numpy.ones, 25_000_000, workers=[one], pure=False) for one in known]
            wait(data)
            cluster.scale(nodes=1)
            until(lambda: "have room for" in (status(cluster)["groups"][0]["note"] or ""))
            assert client.submit(abs, -1, workers=workers(client, job)).result(30) == 1
            del data
            until(lambda: not client.who_has())
            cluster.scale(nodes=1)
            until(lambda: slurm_state(job) == "COMPLETED")
        """,
    )
    assert "stays, as the other workers have room for" in printed, printed


@pytest.mark.concurrent
def test_shrinking_in_the_middle_of_a_shuffle_does_not_start_it_again(user):
    notebook(
        user,
        """
        import dask.dataframe as dd, pandas

        def part(number):
            if number == 11:
                held_until("go")
            return pandas.DataFrame({"key": range(1000), "value": noted(number)})

        with Cluster(cpus_per_task=1, mem="2G") as cluster, Client(cluster) as client:
            cluster.scale(3)
            client.wait_for_workers(3)
            further = jobs(cluster)[1:]
            frame = dd.from_map(part, range(12), meta={"key": int, "value": int}).shuffle("key", shuffle_method="p2p")
            total = client.compute(frame.map_partitions(lambda one: one.assign(value=one.value + 1)).value.sum())
            shuffles = lambda dask_scheduler: len(dask_scheduler.plugins["shuffle"].active_shuffles)
            until(lambda: lines("go.began") and client.run_on_scheduler(shuffles))
            cluster.scale(1)
            time.sleep(2)
            assert jobs(cluster, "draining") == further
            open("go", "w").close()
            assert total.result(60) == 1000 * sum(range(1, 13))
            until(lambda: {slurm_state(job) for job in further} == {"COMPLETED"})
            assert sorted(map(int, lines("ran"))) == list(range(12))
        """,
    )


def test_a_scheduler_here_adapts_from_zero_and_grows_the_group_that_tasks_need(user, presets):
    printed = notebook(
        user,
        """
        with Cluster(scheduler="here", cpus_per_task=1, mem="1G", time="20") as cluster, Client(cluster) as client:
            cluster.adapt(maximum=2, idle_after=6)
            cluster.adapt(maximum_nodes=2, idle_after=6, group="big")
            time.sleep(1)
            assert not run("squeue", "--me", "-h")
            assert client.scatter(5).result() == 5
            assert sum(client.gather(client.map(noted, range(8)))) == 28
            assert {job["group"] for job in status(cluster)["jobs"]} == {"default"}
            with dask.annotate(resources={"big": 1}):
                placed = dask.delayed(os.getenv)("SLURM_JOB_ID")
            job = placed.compute()
            (row,) = (one for one in status(cluster)["jobs"] if one["job"] == job)
            assert (row["group"], row["nodes"]) == ("big", 2)
            until(lambda: not run("squeue", "--me", "-h"))
            assert slurm_state(job) == "COMPLETED" and client.submit(abs, -2).result(60) == 2
        """,
    )
    assert "workers use eth0 and not the faster ib0" in printed, printed
    assert_no_job_is_left(user)


@pytest.mark.concurrent
def test_a_batch_job_with_no_workers_of_its_own_adapts(user):
    script = "from distributed import Client; print('sum', sum(Client().gather(Client.current().map(abs, range(99)))))"
    log = user.run(
        ["daskslurm", "submit", "-c1", "--mem=1G", "--workers-per-node=0", "--adapt=0:2", "--", "python", "-c", script]
    )
    assert "sum 4851" in log and "has joined group default: 1 worker on" in log and "tcp on ib0" in log, log
    assert_no_job_is_left(user)


@pytest.mark.long
def test_failing_jobs_pause_their_group_and_fail_the_work_that_waits(user, presets):
    notebook(
        user,
        """
        with Cluster(cpus_per_task=1, mem="1G") as cluster, Client(cluster) as client:
            cluster.adapt(maximum_nodes=1, group="broken")
            cluster.scale(nodes=1, group="nowhere")
            with pytest.raises(RuntimeError, match="3 jobs in a row.*cannot import no_such_module"):
                client.submit(abs, -1, resources={"broken": 1}).result(90)
            with pytest.raises(Exception, match="is paused"):
                cluster.wait_for_workers(2)
            assert "invalid partition" in status(cluster)["groups"][2]["note"]
            assert client.submit(abs, -2, resources={"default": 1}).result(30) == 2
            with pytest.raises(Exception, match="unknown preset 'gpus'; the nearest is 'gpu'"):
                cluster.scale(1, group="gpus")
            assert sum(name.startswith("job-") for name in os.listdir(status(cluster)["run_directory"])) == 3
        """,
    )


def test_joining_by_hand_and_jobs_that_cannot(user, firewall):
    first = user.up("-w node01 -c1", "--name sea --start-timeout 20 --node-timeout 5").ready()
    joined = user.up("-w node0[2-3] -c1", "--join sea").expect("joined the cluster of job")
    assert "2 workers on 2 nodes, tcp on ib0" in joined.log and status(user, first)["workers"] == 3
    assert ": scheduler" not in joined.log
    firewall("node04", 'oifname "ib0" drop', hook="output")
    assert "cannot reach the cluster over ib0" in user.up("-w node04 -c1", "--join sea").wait(69)
    assert "mode is ucx here, and tcp in the cluster" in user.up("-c1", "--join sea --mode ucx").wait(2)
    assert "runs no command" in user.run("daskslurm submit --join sea -- true", status=2)
    assert "has joined the cluster" in user.run("daskslurm submit -w node02 -c1 --join sea")
    assert "has left its cluster" in user.run(f"daskslurm down {joined.id}")
    assert "stopped by `daskslurm down`" in joined.wait()
    assert status(user, first)["workers"] == 2 and "has not joined: node04: cannot reach" in first.log
    user.run("daskslurm down sea")
    first.wait()
    assert "has ended" in user.up("-c1", f"--join {first.id}").wait(69)
    assert_no_job_is_left(user)


@pytest.mark.long
def test_jobs_that_die_while_joining_running_or_draining_count_against_no_task(user):
    user.write("slow.py", "import os, scaled\nif os.path.exists('stall'): scaled.held_until('start')")
    notebook(
        user,
        """
        def kill(job):
            subprocess.run(["scancel", "--signal=KILL", "--full", job], check=True)

        options = dict(cpus_per_task=1, mem="1G", preload="slow", set={"distributed.scheduler.allowed-failures": 0})
        with Cluster(workers_per_node=0, **options) as cluster, Client(cluster) as client:
            open("stall", "w").close()
            cluster.scale(1)
            joining = until(lambda: lines("start.began"))[0]
            os.remove("stall")
            kill(joining)
            task = client.submit(held_until, "go")
            run("scancel", until(lambda: lines("go.began"))[0])
            draining = until(lambda: lines("go.began")[1:])[0]
            cluster.scale(0)
            until(lambda: jobs(cluster, "draining"))
            kill(draining)
            until(lambda: len(status(cluster)["jobs"]) == 1)
            open("go", "w").close()
            cluster.scale(1)
            assert task.result(60) == lines("go.began")[2]
            with pytest.raises(Exception, match="Attempted to run task"):  # a task that kills its worker still counts
                client.submit(os._exit, 1).result(60)
        """,
    )
    assert_no_job_is_left(user)


@pytest.mark.parametrize(
    "killed", ["the head", "the launcher", "the whole job", pytest.param("its node", marks=pytest.mark.long)]
)
def test_no_job_outlives_the_head(lab, user, killed):
    up = "daskslurm up --node-timeout 6 --workers-per-node 1"
    # If the script ended with the launcher, Slurm would kill srun, which sometimes kills the head before it can act.
    script = f"{up}; sleep 100" if killed == "the launcher" else f"exec {up}"
    first = user.batch("-w node01 --exclusive --mem=2G", script).ready()
    blocker = user.sbatch("-N2 --exclusive --wrap 'sleep 600'")
    user.run("daskslurm scale --nodes 3")
    (running,), (queued,) = jobs_in(user, first, "running", 1), jobs_in(user, first, "queued", 1)
    patterns = {
        "the head": "^[^ ]*python.*daskslurm.agent",
        "the launcher": "daskslurm up",
        "the whole job": "daskslurm|srun",
    }
    if killed == "its node":
        lab["node01"].halt()
    else:  # All are stopped first, so that none reacts to the death of another.
        pids = " ".join(map(str, user.pids("node01", patterns[killed])))
        lab["node01"].shell(f"kill -STOP {pids} || true; kill -KILL {pids} || true")
    try:
        running.wait(0 if killed == "the launcher" else 70, deadline=15)
        (log,) = first.directory.glob(f"run-1/job-{running.id}.out")
        assert f"the cluster of job {first.id} " in log.read_text()
        queued.wait(None, deadline=20)
        assert queued.field("JobState") == ("CANCELLED" if killed in ("the head", "the launcher") else "FAILED")
    finally:
        user.run(f"scancel {blocker.id}")
        if killed == "its node":
            lab.boot(lab["node01"])


@pytest.mark.rapids
@pytest.mark.concurrent
def test_gpu_workers_join_over_ucx_and_hand_their_memory_over(user, presets, stand_in):
    printed = notebook(
        user,
        """
        with Cluster(mode="ucx", preset="gpu") as cluster, Client(cluster) as client:
            cluster.scale(4)
            client.wait_for_workers(4)
            first, job = jobs(cluster)
            assert all(address.startswith("ucx") for address in workers(client, job))
            data = client.submit(bytes, 2**20, workers=workers(client, job), resources={"gpu": 1})
            wait(data)
            cluster.scale(2)
            until(lambda: slurm_state(job) == "COMPLETED")
            assert client.submit(len, data, resources={"gpu": 1}).result(30) == 2**20
            print(open(f"{status(cluster)['run_directory']}/job-{job}.out").read())
        """,
        env=stand_in,
    )
    assert "2 workers on 1 node, UCX tcp on ib0, 2 distinct GPUs" in printed, printed
    assert_no_job_is_left(user)


def test_a_job_that_is_preempted_hands_its_data_over(user, presets):
    notebook(
        user,
        """
        with Cluster(cpus_per_task=1, mem="1G") as cluster, Client(cluster) as client:
            cluster.scale(nodes=1, group="spare")
            client.wait_for_workers(2)
            job = status(cluster)["jobs"][1]
            data = client.scatter(7, workers=workers(client, job["job"]))
            run("sbatch", "--exclusive", "-w", job["hosts"][0], "--wrap=true")
            until(lambda: slurm_state(job["job"]) not in ("RUNNING", "SIGNALING", "COMPLETING"), 30)
            print(slurm_state(job["job"]))
            assert data.result(10) == 7
            assert "ExitCode=0:0" in run("scontrol", "show", "job", job["job"])
            client.wait_for_workers(2, timeout=60)
        """,
    )


@pytest.mark.long
def test_work_outlives_the_time_limit_of_its_jobs(user):
    notebook(
        user,
        """
        with Cluster(scheduler="here", nodes=1, cpus_per_task=1, time="1") as cluster, Client(cluster) as client:
            total, seen = client.scatter(0), set()
            for number in range(45):
                total = client.submit(lambda earlier, number: earlier + noted(number, 2), total, number)
            while not total.done():
                seen.update(jobs(cluster))
                time.sleep(2)
            assert total.result() == sum(range(45)) and list(map(int, lines("ran"))) == list(range(45))
        until(lambda: {slurm_state(job) for job in seen} == {"COMPLETED"})
        assert len(seen) > 2
        """,
        deadline=300,
    )


@pytest.mark.long
def test_plain_work_grows_a_cpu_group_and_a_task_too_large_for_it_fails(user, presets):
    notebook(
        user,
        """
        from dask.sizeof import sizeof

        class Odd:
            pass

        def odd():
            sizeof.register(Odd)(lambda _: 1e6)
            return Odd()

        with Cluster(cpus_per_task=1, mem="1G") as cluster, Client(cluster) as client:
            cluster.adapt(maximum_nodes=1, group="gpu")
            adaptive = cluster.adapt(maximum_nodes=2, group="big")
            kept = client.submit(odd)
            wait(kept)
            assert not jobs(cluster)[1:]
            tasks = client.map(time.sleep, [5] * 100, pure=False)
            until(lambda: jobs(cluster)[1:])
            del tasks
            with pytest.raises(RuntimeError, match="asks for big=9, which no worker has"):
                client.submit(abs, -1, resources={"big": 9}).result(30)
            adaptive.stop()
            sizes = [(one["size"], one["nodes"]) for one in status(cluster)["groups"][1:]]
            assert sizes == [("0 to 1 node", 0), ("2 nodes", 2)]
        """,
    )


@pytest.mark.long
@pytest.mark.parametrize("what", ["task", "shuffle"])
def test_what_is_longer_than_any_job_fails(user, what):
    notebook(
        user,
        f"""
        import dask.dataframe as dd, pandas

        def part(number):
            time.sleep(3)
            return pandas.DataFrame({{"key": range(10)}})

        with Cluster(scheduler="here", nodes=1, cpus_per_task=1, time="1") as cluster, Client(cluster) as client:
            frame = dd.from_map(part, range(100), meta={{"key": int}}).shuffle("key", shuffle_method="p2p")
            work = client.submit(time.sleep, 600) if "{what}" == "task" else client.compute(frame.map_partitions(len))
            with pytest.raises(RuntimeError, match="{what}.* time limit of 3 jobs"):
                work.result(280)
        """,
        deadline=330,
    )


@pytest.mark.long
@pytest.mark.parametrize("start", ["salloc -N2", "srun -N2"])
def test_tasks_of_a_bare_srun_scale_and_any_allocation_joins(user, start):
    first = user.batch("-N1", "srun daskslurm up --adapt 2:2").expect("has joined")
    terminal = user.terminal(f"{start} daskslurm up --join {first.id}")
    terminal.expect("joined the cluster of job")
    user.run("daskslurm down")
    assert "has stopped" in terminal.wait() and first.wait()
    assert_no_job_is_left(user)


def test_a_drained_worker_exits_as_python_does(user):
    user.write("logbook.py", "import os\nlog = open(f'{os.environ[\"SLURM_JOB_ID\"]}.book', 'w')\nlog.write('kept')")
    code = """
    with Cluster(preload="logbook") as cluster:
        cluster.scale(nodes=2)
        further = until(lambda: jobs(cluster)[1:])[0]
        cluster.scale(nodes=1)
        until(lambda: slurm_state(further) == "COMPLETED")
        assert lines(f"{further}.book") == ["kept"]
    """
    notebook(user, code)
