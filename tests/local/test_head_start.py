"""A script whose first imports ran while the cluster started."""

import subprocess
import sys

import psutil
import pytest

from tests.lab.hosts import wait_until
from tests.lab.user import found
from tests.local.program import SMALL, run

pytestmark = pytest.mark.usefixtures("home")
SELF_PORTRAIT = '''"""Its own text."""
import dask, gc, multiprocessing, os, signal, sys
import beside

def double(number):
    return 2 * number

if __name__ == "__main__":
    print(sorted(globals()), __doc__, __file__, __spec__, __package__, __loader__.path, __builtins__)
    print(sys.argv, sys.orig_argv, sys.path, sys.flags, sys.stdin.read(), beside.__file__, gc.isenabled())
    print(os.listdir("/proc/self/fd"), signal.getsignal(signal.SIGUSR1), signal.getsignal(signal.SIGUSR2))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(double, [1, 2]))
    os.system(f"cp /proc/{os.getpid()}/cmdline .")
    double(None)
'''


@pytest.mark.any_dask
def test_it_sees_what_a_plain_run_sees(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/beside.py").touch()
    (tmp_path / "app/job.py").write_text(SELF_PORTRAIT)
    command, options = [sys.executable, "-u", "./app/job.py", "a b", "-m"], {"cwd": tmp_path, "input": "typed"}
    plain = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    ours = run("up", *SMALL, "--", *command, status=1, **options)
    assert "head_start.py" in (tmp_path / "cmdline").read_text()
    assert "[2, 4]" in plain.stdout and ours.stdout == plain.stdout
    assert plain.stderr.startswith("Traceback") and plain.stderr in ours.stderr


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("raise SystemExit(3)", 3), ("raise KeyboardInterrupt", 130)])
@pytest.mark.any_dask
def test_it_ends_as_a_plain_run_does(tmp_path, ending, status):
    (tmp_path / "job.py").write_text(f"import dask\nunclosed = open('out', 'w')\nunclosed.write('kept')\n{ending}")
    run("up", *SMALL, "--", sys.executable, "job.py", status=status, cwd=tmp_path)
    assert (tmp_path / "out").read_text() == "kept"


@pytest.mark.parametrize(("method", "ahead"), [("forkserver", True), ("spawn", False)])
def test_its_imports_are_done_ahead_and_it_finds_the_cluster(tmp_path, method, ahead):
    source = """
import json, os, sys
import dask.bag, distributed
import psutil
client = distributed.Client()
born = lambda: psutil.Process().create_time()
warm = client.run(lambda: "dask.bag" in sys.modules)
print("FOUND", json.dumps([born() < client.submit(born).result(), *warm.values(), client.dashboard_link]))
"""
    (tmp_path / "job.py").write_text(source)
    done = run("up", *SMALL, f"--start-method={method}", "--", sys.executable, "job.py", cwd=tmp_path)
    early, warm, link = found(done.stdout)
    assert (early, warm) == (ahead, ahead) and "token=" in link


@pytest.mark.any_dask
def test_a_failing_import_is_the_scripts_own_error(tmp_path):
    (tmp_path / "job.py").write_text("import os\nfrom dask import nothing\n")
    errors = run("up", *SMALL, "--", sys.executable, "job.py", status=1, cwd=tmp_path).stderr
    assert errors.count("Traceback") == 1 and 'job.py", line 2' in errors


@pytest.mark.parametrize(
    "setup",
    ["raise ValueError", "import psutil; psutil.Process().parent().parent().kill(); __import__('time').sleep(99)"],
)
@pytest.mark.any_dask
def test_it_never_runs_if_the_cluster_fails_to_start(tmp_path, setup):
    (tmp_path / "bad.py").write_text(f"def dask_setup(worker): {setup}")
    job = tmp_path / "job.py"
    job.write_text("import dask\nopen('ran', 'w')")
    done = run("up", *SMALL, "--worker-option=preload=bad.py", "--", sys.executable, job, status=70, cwd=tmp_path)
    wait_until(
        lambda: all(str(job) not in (one.info["cmdline"] or ()) for one in psutil.process_iter(["cmdline"])), job
    )
    assert not (tmp_path / "ran").exists() and "ignored SIGTERM" not in done.stderr


def test_no_file_of_the_users_runs_ahead(tmp_path):
    (tmp_path / "sparse.py").write_text("import dask.array\nprint('ran')")  # a name that dask.array tries
    assert run("up", *SMALL, "--", sys.executable, "sparse.py", cwd=tmp_path).stdout == "ran\n"


@pytest.mark.any_dask
def test_its_death_ends_the_start(tmp_path):
    (tmp_path / "job.py").write_text("import dask")
    kill = "[one.kill() for one in psutil.Process().parent().parent().children() if 'job.py' in one.cmdline()]"
    (tmp_path / "bad.py").write_text(f"import psutil, time\ndef dask_setup(worker): {kill}; time.sleep(999)")
    done = run("up", *SMALL, "--worker-option=preload=bad.py", "--", sys.executable, "job.py", status=137, cwd=tmp_path)
    assert "the command was killed by SIGKILL during its first imports" in done.stderr and "ready" not in done.stderr
