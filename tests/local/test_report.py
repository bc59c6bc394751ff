"""`top` and `report` on real clusters. These need neither root nor Slurm."""

import json
import os
import signal
import stat
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.lab.hosts import wait_until
from tests.lab.user import Terminal
from tests.local.program import PROGRAM, SMALL, run

pytestmark = pytest.mark.usefixtures("home")
JOB = """
import distributed, time
def fit(number):
    if number % 10 == 0:
        raise ValueError(f"singular [/b]\\x1b[2J matrix {number}")
client = distributed.Client()
distributed.wait(client.map(fit, range(30)))
client.submit(time.sleep, 600, key="slow-1").result()
"""


def test_a_job_is_shown_while_it_runs_and_after_it_was_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    with open(tmp_path / "log", "w") as log:
        launcher = psutil.Popen([PROGRAM, "up", *SMALL, "--", sys.executable, "-c", JOB], stderr=log)
    try:
        wait_until(lambda: "failed on" in (tmp_path / "log").read_text(), (tmp_path / "log").read_text, 90)
        terminal = Terminal([PROGRAM, "top"])
        terminal.expect("slow-1")
        frame = run("top").stdout
        assert "slow-1" in frame and "3 x fit: ValueError: singular [/b]" in frame and "\x1b" not in frame
        terminal.process.send_signal(signal.SIGINT)
        terminal.wait()
    finally:
        processes = [launcher, *launcher.children(recursive=True)]
        for number in (signal.SIGSTOP, signal.SIGKILL):  # None may live to record the death of another.
            for process in processes:
                with suppress(psutil.Error):
                    process.send_signal(number)
        launcher.wait()
    report = json.loads(run("report", "--json", "--html", tmp_path / "page.html").stdout)
    assert report["state"].startswith("killed") and report["tasks_left"] == 1
    assert {one["name"]: (one["done"], one["failed"]) for one in report["tasks"]} == {"fit": (27, 3), "slow": (0, 0)}
    assert 0 < report["core_seconds"]["busy"] < report["core_seconds"]["allocated"]
    (error,) = report["errors"]
    assert (error["task"], error["count"], error["node"]) == ("fit", 3, os.uname().nodename.partition(".")[0])
    assert stat.S_IMODE((tmp_path / "page.html").stat().st_mode) == 0o600
    assert (tmp_path / "log").read_text().count("ValueError") == 1
    assert "cannot write" in run("report", "--html", tmp_path / "absent/page.html", status=69).stderr


def test_a_client_with_the_keywords_of_a_local_cluster_is_explained():
    code = "from distributed import Client\nClient(n_workers=8)"
    log = run("up", *SMALL, "--", sys.executable, "-c", code, status=1, stdin=subprocess.DEVNULL).stderr
    assert "line 2, passes n_workers to Client" in log and "write Client() with no arguments" in log
    assert "finding" not in log and "progress" not in log
