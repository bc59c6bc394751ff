"""A forked worker starts and ends as a fresh process does. These need neither root nor Slurm."""

import os
import sys

import pytest

from tests.lab.user import PROJECT, found
from tests.local.program import SMALL, run

pytestmark = pytest.mark.usefixtures("home")
JOBS = PROJECT / "tests/jobs"
UCX = os.environ.get("DASKSLURM_TEST_UCX")
STATEFUL = """
import atexit, os, random, uuid
import numpy as np
makers = [np.random.default_rng().random, np.random.RandomState().rand, random.Random().random]
name = uuid.uuid4().hex
log = open(f"{name}.log", "w")
atexit.register(lambda: open(f"{name}.atexit", "w").close())
"""


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_each_worker_has_its_own_state_and_exit_and_takes_its_programs_along(tmp_path, method):
    (tmp_path / "stateful.py").write_text(STATEFUL)
    flags = ["--local", "--device=cpu", "--workers-per-node=2", f"--start-method={method}", "--preload=stateful"]
    seen = found(run("up", *flags, "--", sys.executable, JOBS / "lifetimes.py", cwd=tmp_path).stdout)
    assert len(seen["draws"]) == 4 and all(len(set(values)) == 4 for values in zip(*seen["draws"], strict=True))
    assert seen["after a neighbour's death"] == [0, 4] and seen["after a restart"] == 0
    assert not any(os.path.exists(f"/proc/{pid}") for pid in seen["at the end"])
    for name in (draws[0] for draws in seen["draws"]):
        assert (tmp_path / f"{name}.log").read_text() == "written" and (tmp_path / f"{name}.atexit").exists()


FORKED_FROM = """
import distributed, json, os, sys

def look():
    threads = os.listdir(f"/proc/{os.getppid()}/task")
    return [len(threads), "pyarrow" in sys.modules, os.environ.get("JE_ARROW_MALLOC_CONF")]

print("FOUND", json.dumps(distributed.Client().submit(look).result()))
"""


def test_workers_are_forked_from_one_thread_although_pyarrow_is_loaded():
    assert found(run("up", *SMALL, "--", sys.executable, "-c", FORKED_FROM).stdout) == [1, True, None]


SLOW_TO_CLOSE = """
import logging, time

def stall(record):
    if record.getMessage().startswith("Stopping worker"):
        open("closing", "w").close()
        time.sleep(1)
    return True

logging.getLogger("distributed.worker").addFilter(stall)
"""


@pytest.mark.parametrize(
    "call",
    [
        "c.sync(c.scheduler.unregister, address=worker, stimulus_id='as-after-a-drain')",
        "c.retire_workers([worker])",
        "c.shutdown()",
        "c.restart()",
    ],
    ids=["drain", "retire", "shutdown", "restart"],
)
def test_a_worker_that_is_closing_as_the_job_ends_exits_as_python_does(tmp_path, call):
    (tmp_path / "book.py").write_text("import os\nlog = open(f'{os.getpid()}.log', 'w')\nlog.write('kept')")
    (tmp_path / "slow.py").write_text(SLOW_TO_CLOSE)
    code = f"import distributed, os, time\nc = distributed.Client()\n(worker,) = c.nthreads()\n{call}\n"
    code += "while not os.path.exists('closing'): time.sleep(0.01)\nos._exit(0)"
    run("up", *SMALL, "--preload=book", "--preload=slow", "--", sys.executable, "-c", code, cwd=tmp_path)
    assert {log.read_text() for log in tmp_path.glob("*.log")} == {"kept"}


def test_an_error_in_the_schedulers_figures_does_not_end_the_cluster(tmp_path):
    (tmp_path / "breaks.py").write_text("def dask_setup(scheduler): scheduler.journal.sample = lambda: 1 / 0")
    code = "import distributed, time; c = distributed.Client(); time.sleep(2.5); print(c.submit(abs, -7).result())"
    done = run("up", *SMALL, "--scheduler-option=preload=breaks.py", "--", sys.executable, "-c", code, cwd=tmp_path)
    assert done.stdout == "7\n" and done.stderr.count("figures failed (ZeroDivisionError") == 1


def test_the_failure_report_names_the_task_its_exception_and_its_node():
    code = "import ctypes, distributed; c = distributed.Client()\n"
    code += "distributed.wait(c.submit(ctypes.string_at, 0, key='crash-1'))\n"
    code += "def fit(): raise ValueError('singular\\x1b[2J')\nc.submit(fit, key='fit-7').result()"
    flags = ["--set=distributed.scheduler.allowed-failures=0", "--", sys.executable, "-c", code]
    report, node = run("up", *SMALL, *flags, status=1).stderr.partition("daskslurm: failed on ")[2], os.uname().nodename
    assert (
        f"on {node.partition('.')[0]}, task fit-7 failed with ValueError: singular" in report and "\x1b" not in report
    )
    assert "task crash-1 failed with KilledWorker" in report


@pytest.mark.rapids
@pytest.mark.skipif(not UCX, reason="needs DASKSLURM_TEST_UCX")
def test_ucx_on_loopback():
    flags = ["--local", "--device=cpu", "--workers-per-node=2", "--mode=ucx", f"--ucx-prefix={UCX}"]
    assert "2 workers on 1 node, UCX" in run("up", *flags, "--", "true").stderr


TIMERS = """
import json, time
from distributed import Client, get_worker

def timers(dask_worker):
    return [dask_worker.periodic_callbacks[name].is_running() for name in ("profile", "tick")]

def spin():
    while time.thread_time() < 1:
        pass
    return timers(get_worker())

client = Client()
give_up = time.monotonic() + 30
while any(idle := client.run(timers).popitem()[1]) and time.monotonic() < give_up:
    time.sleep(0.1)
busy = client.submit(spin).result()
print("FOUND", json.dumps([idle, busy, client.profile()["count"]]))
"""


def test_an_idle_worker_stops_its_timers_and_a_task_is_still_profiled():
    idle, busy, samples = found(run("up", *SMALL, "--", sys.executable, "-c", TIMERS).stdout)
    assert idle == [False, False] and busy == [True, True] and samples > 10
