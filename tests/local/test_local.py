"""The command line on this machine alone. These need neither root nor Slurm."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import daskslurm
from daskslurm.cli.group import VERBS
from tests.lab.hosts import wait_until
from tests.lab.user import PROJECT, found
from tests.local.program import PROGRAM, SMALL, run

pytestmark = pytest.mark.usefixtures("home")


def test_the_example():
    done = run("up", *SMALL, "--", sys.executable, PROJECT / "examples/merge.py", 200_000)
    assert done.stdout.endswith("the result is correct\n") and "tcp on lo" in done.stderr


def test_outside_an_allocation_both_ways_are_explained():
    (line,) = run("up", status=2).stderr.splitlines()
    assert "sbatch" in line and "--local" in line


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [(["up", "--local", "--mode=ibb"], "'ib'"), (["up", "--mod=ib"], "--mode"), (["stauts"], "'status'")],
)
def test_bad_usage_gets_one_line_before_anything_starts(home, arguments, hint):
    (line,) = run(*arguments, status=2).stderr.splitlines()
    assert hint in line and not list(home.iterdir())


def test_serve_connect_status_and_down():
    with subprocess.Popen([PROGRAM, "up", *SMALL]) as serving:
        try:
            wait_until(lambda: json.loads(run("status", "--json").stdout), "the cluster to be listed")
            with daskslurm.connect() as client:
                assert client.submit(sum, [1, 2]).result() == 3
            assert json.loads(run("status", "--json").stdout)[0]["state"] == "running"
            run("down")
            assert serving.wait(60) == 0
        finally:
            serving.terminate()
    with pytest.raises(daskslurm.DaskSlurmError, match="no live cluster"):
        daskslurm.connect()


def test_a_killed_agent_leaves_no_process_and_no_spill_directory(tmp_path):
    command = f"sleep 999 & echo $! > {tmp_path}/pid; kill -9 $PPID; wait"
    done = run("up", *SMALL, f"--local-directory={tmp_path}/spill", "--", "sh", "-c", command, status=70)
    assert "the agent died" in done.stderr
    pid = int((tmp_path / "pid").read_text())
    wait_until(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie", "the orphan to end")
    wait_until(lambda: not list((tmp_path / "spill").iterdir()), "the spill directory to go")


def test_forked_workers_start_warm_within_their_thread_limits(tmp_path):
    (tmp_path / "heavy.py").write_text("import os\nIMPORTED_IN = os.getpid()")
    inspect = """
import json, os, sys, distributed
def look():
    import numpy, psutil
    before = psutil.Process().num_threads()
    numpy.ones((500, 500)) @ numpy.ones((500, 500))
    warm = "pandas" in sys.modules and sys.modules["heavy"].IMPORTED_IN == os.getpid()
    return [warm, psutil.Process().num_threads() - before]
print("FOUND", json.dumps(distributed.Client().submit(look).result()))
"""
    done = run("up", *SMALL, "--preload=heavy", "--", sys.executable, "-c", inspect, cwd=tmp_path)
    assert found(done.stdout) == [True, 0]


def test_the_command_does_not_exist():
    assert "'no-such-program' was not found" in run("up", *SMALL, "--", "no-such-program", status=127).stderr


def test_a_failure_that_only_mentions_a_signal_is_no_consequence(home, tmp_path):
    (tmp_path / "bad.py").write_text("def dask_setup(worker): raise ValueError('no handler for SIGTERM')")
    run("up", *SMALL, "--worker-option=preload=bad.py", "--", "true", status=70, cwd=tmp_path)
    (outcome,) = home.glob("*/*/run-1/outcome.json")
    assert [failure["consequence"] for failure in json.loads(outcome.read_text())["failures"]] == [False]


def test_the_summary_counts_spilled_bytes(home):
    code = "import distributed, numpy, time; c = distributed.Client()\n"
    code += "distributed.wait(kept := c.map(numpy.random.bytes, [10**7] * 8, pure=False))\n"
    code += "def spilled(dask_scheduler): return dask_scheduler.memory.spilled\n"
    code += "while c.run_on_scheduler(spilled) <= 4e7: time.sleep(0.1)"
    run(
        "up",
        *SMALL,
        "--memory-limit=1GB",
        "--set=distributed.worker.memory.target=0.03",
        "--",
        sys.executable,
        "-c",
        code,
    )
    (summary,) = home.glob("*/*/run-1/summary.json")
    assert 4e7 < json.loads(summary.read_text())["usage"]["spilled_bytes"] < 9e7


def test_doctor():
    findings = json.loads(run("doctor", "--local", "--device=cpu", "--json").stdout)
    assert findings["modes"]["tcp"]["works"] and not findings["modes"]["nvlink"]["works"]


@pytest.mark.parametrize("verb", VERBS)
def test_help_has_an_example_and_imports_nothing_heavy(verb, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    done = run(verb, "--help")
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert f"daskslurm {verb}" in done.stdout.partition("Example:")[2]
    assert "click" in imported and not imported & {"dask", "asyncio", "yaml", "rich", "psutil"}


@pytest.mark.parametrize(("typed", "completed"), [("st", "status"), ("up --mo", "--mode"), ("up --mode n", "nvlink")])
def test_completion_in_bash(typed, completed):
    script = f"""
eval "$(_DASKSLURM_COMPLETE=bash_source daskslurm)"
COMP_WORDS=(daskslurm {typed}) COMP_CWORD={len(typed.split())}
_daskslurm_completion daskslurm; echo "${{COMPREPLY[@]}}"
"""
    environ = {"PATH": f"{Path(PROGRAM).parent}:/usr/bin:/bin"}
    assert subprocess.check_output(["bash", "-c", script], env=environ, text=True, timeout=60).strip() == completed


@pytest.mark.parametrize(("method", "warm"), [("forkserver", True), ("spawn", False)])
def test_workers_have_the_scripts_collections(tmp_path, method, warm):
    source = "import sys, dask.bag, distributed\n"
    source += "print(*distributed.Client().run(lambda: 'dask.bag' in sys.modules).values())"
    (tmp_path / "job.py").write_text(source)
    done = run("up", *SMALL, f"--start-method={method}", "--", sys.executable, "job.py", cwd=tmp_path)
    assert done.stdout == f"{warm}\n"


def test_any_keyword_of_dasks_is_taken_and_a_misspelt_one_is_bad_usage():
    options = [f"--{role}-option=blocked_handlers=['feed']" for role in ("scheduler", "worker")]
    code = "import distributed; c = distributed.Client()\n"
    code += "print(c.run_on_scheduler(lambda dask_scheduler: dask_scheduler.blocked_handlers))"
    assert run("up", *SMALL, *options, "--", sys.executable, "-c", code).stdout == "['feed']\n"
    for flag, nearest in [("--worker-option=nthread=2", "nthreads"), ("--scheduler-option=worker_tl=9s", "worker_ttl")]:
        assert f"the nearest is '{nearest}'" in run("up", *SMALL, flag, "--", "true", status=2).stderr


@pytest.mark.parametrize(
    ("removal", "status", "message"),
    [
        ("del multiprocessing.popen_forkserver.Popen.DupFd", 0, "is gone, so workers are spawned"),
        ("del distributed.comm.tcp.TCPBackend._listener_class", 69, "_listener_class, which is gone"),
    ],
)
def test_a_private_name_that_is_gone_is_never_silent(tmp_path, monkeypatch, removal, status, message):
    in_the_server = "'daskslurm.forkserver.server' in __import__('sys').orig_argv"
    imports = "import multiprocessing.popen_forkserver, distributed.comm.tcp"
    (tmp_path / "sitecustomize.py").write_text(f"if {in_the_server}: {imports}; {removal}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert message in run("up", *SMALL, "--", "true", status=status).stderr
