"""A day at the login node: submit, status, logs, exec, attach and down."""

import json
import os
import re

import pytest

from tests.lab.hosts import wait_until
from tests.lab.user import Job, found

pytestmark = pytest.mark.slurm
ODD = """it's "odd" $(touch pwned) `id` # \\ ; é"""


def submitted(user, output):
    return Job(user, re.search(r"submitted job (\d+)", output)[1])


def one_line(user, command, **options):
    output = user.run(command, status=None, **options)
    assert output.count("\n") == 1 and output.startswith("daskslurm: "), output
    return output


@pytest.mark.concurrent
def test_submit_streams_the_output_and_returns_the_status(user):
    os.utime(user.write("job.log", "an earlier job's output\n"), (0, 0))
    flags = ["-N2", "-ojob.log", "-J", ODD, f"--env=ODD={ODD}\r\nsecond line", "--sbatch-arg=--comment=a b"]
    output = user.run(["daskslurm", "submit", *flags, "--", "sh", "-c", 'echo "$ODD $1"; exit 3', "sh", ODD], status=3)
    job = submitted(user, output)
    assert f"{ODD}\nsecond line {ODD}\n" in output and output.splitlines()[-1].startswith("  log ")
    assert user.run(f"squeue -h -t all -j {job.id} -o %j|%k") == f"{ODD}|a b\n"
    assert not (user.directory / "pwned").exists() and "earlier" not in output


@pytest.mark.concurrent
def test_a_printed_script_works_and_holds_only_what_was_asked(user):
    user.write(
        "site.yaml", "daskslurm:\n  presets:\n    small: {nodes: 2, interface: eth0, setup: [export SITE=yes]}\n"
    )
    env = {"DASK_CONFIG": str(user.directory / "site.yaml")}
    script = user.run(["daskslurm", "submit", "--preset=small", "-J", ODD, "--print", "printenv", "SITE"], env=env)
    assert script.count("#SBATCH") == 2
    job = user.sbatch([user.write("printed.sh", script)], env)
    assert "2 workers on 2 nodes, tcp on eth0" in job.wait() and "\nyes\n" in job.log
    assert user.run(f"squeue -h -t all -j {job.id} -o %j") == f"{ODD}\n"


@pytest.mark.concurrent
def test_sbatchs_refusal_is_shown_as_it_is(user):
    assert user.run("daskslurm submit -p nowhere", status=69) == user.run("sbatch -p nowhere --wrap true", status=1)


@pytest.mark.concurrent
def test_a_failed_setup_line_is_reported(user):
    output = user.run("daskslurm submit --setup 'module load nothing'", status=69)
    assert "without starting a cluster" in output and "module: command not found" in output
    assert "this setup line failed with status 127: module load nothing" in output


@pytest.mark.parametrize("line", ["source ./absent", "source ./exits", "source ./fails some-environment"])
@pytest.mark.concurrent
def test_a_setup_line_that_ends_the_job_is_named(user, line):
    user.write("exits", "exit 0")
    user.write("fails", "return 1")
    output = user.run(["daskslurm", "submit", "--setup", line], status=69)
    assert (f"ended in its setup lines, at: {line}" if "exits" in line else f"failed with status 1: {line}") in output


@pytest.mark.concurrent
def test_a_usual_rc_file_can_be_sourced(user):
    user.write("rc", "shopt -q login_shell\nwhich absent\nexport FROM_RC=yes\n[ -f ~/.absent ] && . ~/.absent\n")
    assert "\nyes\n" in user.run("daskslurm submit --setup 'source ./rc' -- printenv FROM_RC")


@pytest.mark.concurrent
def test_a_damaged_record_neither_hides_its_job_nor_keeps_it_from_stopping(user):
    damaged, healthy = (job.ready() for job in [user.up("-N1"), user.up("-N1")])
    assert re.search(rf"{healthy.id} +running +1 +1 +tcp +-\n", user.run("daskslurm status"))  # It has no time limit.
    (damaged.directory / "run-1/ready.json").write_text("")
    refusal = user.run("daskslurm down", status=2)
    assert damaged.id in refusal and healthy.id in refusal
    user.run(f"daskslurm down {healthy.id}")
    assert "ready.json is damaged" in user.run("daskslurm scale --nodes 2", status=69)
    assert user.run("daskslurm exec -- echo hi").endswith(": hi\n")
    assert "is stopping" in user.run("daskslurm down") and "stopped by" in damaged.wait()


@pytest.mark.concurrent
def test_submit_from_inside_a_job(user):
    output = user.run("srun -N1 --mem-per-cpu=100 --cpu-bind=none daskslurm submit -N2 --mem 2G -- true")
    assert "2 workers on 2 nodes" in output


@pytest.mark.concurrent
def test_progress_in_the_queue_and_ctrl_c(user):
    terminal = user.terminal("daskslurm submit --sbatch-arg=--begin=now+1hour")
    terminal.expect("in the queue (BeginTime), expected to start at")
    job = submitted(user, terminal.shown)
    assert json.loads(user.run("daskslurm status --json"))[0]["state"] == "pending"
    assert "still in the queue" in one_line(user, f"daskslurm exec {job.id} -- true")
    terminal.type("\x03")
    assert "\x1b[" in terminal.wait(130) and job.field("JobState") == "CANCELLED"


@pytest.mark.concurrent
def test_down_in_a_salloc_keeps_the_allocation(user):
    script = "daskslurm up & until daskslurm status | grep -q running; do sleep 0.3; done; daskslurm down; wait $!"
    assert user.run(["salloc", "-Q", "-N2", "bash", "-ec", f"{script}; srun echo still"]).count("still") == 2


@pytest.mark.concurrent
def test_each_wrong_job_gets_one_line(user, stranger):
    assert "no live cluster" in one_line(user, "daskslurm down")
    assert "knows no job 999999" in one_line(user, "daskslurm status 999999")
    assert "is not a job id" in one_line(user, "daskslurm logs ../..")
    first, second = (user.run("daskslurm submit --detach --sbatch-arg=--hold").strip() for _ in range(2))
    assert f"2 live clusters: {second}, {first}" in one_line(user, "daskslurm down")
    for verb in ("status", "down", "attach"):
        assert "belongs to another user" in one_line(stranger, f"daskslurm {verb} {first}")
    assert "is cancelled" in user.run(f"daskslurm down {first}")
    assert "tmux is not on PATH" in one_line(user, ["sh", "-c", 'PATH="${PATH%%:*}" daskslurm attach'])
    away = user.write("away.conf", user.lab.conf.read_text() + "SlurmctldPort=1\nMessageTimeout=1\n")
    assert "cannot reach Slurm's controller" in one_line(user, "daskslurm status", env={"SLURM_CONF": away})


class TestServing:
    @pytest.fixture(scope="class")
    @classmethod
    def job(cls, class_user):
        output = class_user.run("daskslurm submit -N3 -t 30 --scheduler-file /tmp/only-on-the-node.json")
        assert "3 workers on 3 nodes" in output and "scheduler_file=" in output and "\x1b" not in output
        return submitted(class_user, output)

    def test_status_after_a_doctor_in_the_same_job(self, job):
        job.user.run(f"srun --jobid={job.id} --overlap -N3 daskslurm doctor")
        assert re.search(rf"{job.id} +running +3 +3 +tcp +0:(29|30):", job.user.run("daskslurm status"))
        one = json.loads(job.user.run(f"daskslurm status --json {job.id}"))
        assert (
            one["transport"] == "tcp on ib0" and one["restarts"] == 0 and 0 < one["memory_used"] < one["memory_limit"]
        )
        assert f"?token={job.record('ready')['token']}" in job.user.run(f"daskslurm status {job.id}")

    def test_exec_folds_output_and_gives_the_highest_status(self, job):
        script = 'printf "%3000s\\n" same; case $(hostname) in node02) echo odd >&2; exit 5;; node03) exit 2;; esac'
        lines = job.user.run(["daskslurm", "exec", "--", "sh", "-c", script], status=5).splitlines()
        assert (
            f"node[01,03]: {'same':>3000}" in lines and "node02: odd" in lines and "daskslurm: node03: exit 2" in lines
        )
        assert job.user.run(["daskslurm", "exec", job.id, "--", "echo", ":", ODD]) == f"node[01-03]: : {ODD}\n"

    def panes(self, job, session):
        tmux = f"tmux list-panes -s -t ={session} -F '#{{pane_id}} #{{@node}} #{{window_index}}'"
        return [line.split() for line in job.user.run(tmux, status=None).splitlines() if line.startswith("%")]

    def test_attach_types_on_every_node(self, job):
        user, session = job.user, f"daskslurm-lab-{job.id}"
        user.run(f"tmux new-session -d -s {session}0 sleep 100", env={"SLURM_NTASKS_PER_GPU": "9"})
        terminal = user.terminal(["sh", "-c", "stty cols 160 rows 48; exec daskslurm attach"])
        terminal.expect("node03")

        def screens():
            return {node: user.run(f"tmux capture-pane -p -t {pane}") for pane, node, _ in self.panes(job, session)}

        wait_until(lambda: sum("$" in screen for screen in screens().values()) == 3, screens)
        terminal.type("echo I am $(hostname) in $SLURM_JOB_ID\n")
        wait_until(lambda: all(f"I am {node} in {job.id}" in screen for node, screen in screens().items()), screens)
        before = self.panes(job, session)
        user.run("daskslurm attach --no-sync")
        assert self.panes(job, session) == before
        assert user.run(f"tmux show-options -wv -t ={session}: synchronize-panes") == "off\n"
        user.run(f"tmux kill-session -t ={session}0")

    def test_attach_from_inside_tmux_to_some_nodes_in_small_windows(self, job):
        user = job.user
        inner = "daskslurm attach --nodes node[02-03]; sleep 5"
        user.terminal(["sh", "-c", f"stty cols 60 rows 20; exec tmux new-session -s outer '{inner}'"])

        def subset():
            return re.search(rf"daskslurm-lab-{job.id}-\w+", user.run("tmux list-clients -F '#{session_name}'"))

        assert [pane[1:] for pane in self.panes(job, wait_until(subset, "the switch")[0])] == [
            ["node02", "0"],
            ["node03", "1"],
        ]
        assert "has no node node09" in one_line(user, "daskslurm attach --nodes node09")

    def test_down_completes_the_job_closes_the_panes_and_leaves_the_logs(self, job):
        user = job.user
        follower = user.terminal("daskslurm logs -f --node node02")
        follower.expect("Start worker at")
        user.run("daskslurm down")
        job.wait()
        assert job.field("JobState") == "COMPLETED"
        assert "stopping" in follower.wait() and "node01: " not in follower.shown
        stamped = re.findall(r"^(node0\d): (\S+ \d\S+) - daskslurm", user.run("daskslurm logs"), re.MULTILINE)
        assert len(stamped) == 6 and [stamp for _, stamp in stamped] == sorted(stamp for _, stamp in stamped)
        wait_until(lambda: "daskslurm-lab" not in user.run("tmux list-sessions", status=None), "the panes to close")
        assert re.search(rf"{job.id} +ended", user.run("daskslurm status"))


@pytest.mark.concurrent
def test_a_cluster_from_python(user):
    code = """
import daskslurm, dask, distributed, json
dask.config.set({"daskslurm.nodes": 2, "daskslurm.nodelist": "node[01-02]"})
with daskslurm.Cluster(time="0:10:00", env={"N": 1}, worker_set={"my": {"text": "1"}}) as cluster:
    with distributed.Client(cluster) as client:
        assert client.dashboard_link == cluster.dashboard_link and "token" not in cluster.dashboard_link
        assert client.submit(lambda: dask.config.get("my.text")).result() == "1"
        assert f"Job:</strong> {cluster.job_id}<" in client._repr_html_()
    assert cluster.get_client() is cluster.get_client() and len(cluster.get_client().nthreads()) == 2
    assert json.load(open(cluster.scheduler_file))["address"] == cluster.scheduler_address
assert "Start worker" in cluster.get_logs()["node02"] and "closed" in repr(cluster)
print("FOUND", json.dumps(cluster.job_id))
"""
    output = user.python(code)
    job = Job(user, found(output))
    job.wait()
    assert output.count("\n") == 1 and job.record("request")["settings"]["idle_timeout"] == 1800


@pytest.mark.concurrent
def test_a_cluster_that_fails_raises_its_root_cause(user):
    output = user.python("import daskslurm; daskslurm.Cluster(mode='ib')", status=1)
    assert "DaskSlurmError" in output and "no active RDMA port" in output


@pytest.mark.concurrent
def test_an_interrupt_in_the_queue_releases_the_job(user):
    terminal = user.terminal(["python", "-c", "import daskslurm; daskslurm.Cluster(sbatch_arg='--hold')"])
    wait_until(lambda: list(user.state.glob("lab/*/submission.json")), "the submission")
    terminal.type("\x03")
    terminal.expect("KeyboardInterrupt")
    assert user.run("squeue --me -h") == ""


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)", "cluster.get_client().shutdown()"])
@pytest.mark.concurrent
def test_the_nodes_are_freed_however_the_kernel_ends(user, ending):
    timeout = 6 if "kill" in ending else 999
    code = f"import daskslurm, os; cluster = daskslurm.Cluster(idle_timeout={timeout})\n"
    code += f"print('FOUND', cluster.job_id, flush=True); {ending}"
    output = user.python(code, status=None)
    assert "Traceback" not in output and "(exit 0)" in Job(user, str(found(output))).wait()


@pytest.mark.concurrent
def test_the_example_notebook_runs_in_a_real_kernel(user):
    user.run("jupyter-execute examples/notebook.ipynb --inplace")
    outputs = json.dumps(
        [cell.get("outputs") for cell in json.loads((user.directory / "examples/notebook.ipynb").read_text())["cells"]]
    )
    assert "4 workers on 2 nodes" in outputs and "Scheduler file:" in outputs and "499999500000" in outputs
    assert " at 0x" not in outputs
    assert "RUNNING" not in user.run("squeue --me -h -o %T")


def test_large_and_secret_values_reach_the_job_and_no_command_line(user):
    old = user.state / "lab/999999/run-1"
    user.run(["sh", "-c", f"mkdir -p -m 700 {old}; echo damaged > {old}/request.json"])  # it must block nothing
    code = "import dask, distributed, os; look = lambda: len(dask.config.get('my.key')); c = distributed.Client()\n"
    code += "print(look(), c.submit(look).result(), c.run_on_scheduler(look)); os.system('ps -ww -e -o args')\n"
    code += "os.system('env | grep resources')"  # a worker's option is not the command's to inherit
    flags = [f"--set=my.key={'secret' * 20_000}", "--worker-option=resources={'secret': 1}", "--env=A=secret"]
    output = user.run(
        ["daskslurm", "submit", *flags, "--", "python", "-c", code], env={"DASK_DASKSLURM__SET__MY__KEY": "x"}
    )
    assert "120000 120000 120000" in output and "daskslurm up" in output and "secret" not in output
