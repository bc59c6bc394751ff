"""Seconds from a fault until the nodes are free. For a fault at start, from the job's start. Lab only."""

import statistics
import time
from contextlib import contextmanager

from tests.lab.hosts import wait_until
from tests.lab.user import found

AGENT = r"^\S*python\S* -P -m daskslurm.supervise.task_main"
TIMEOUT = 6
NOW = "date +%s.%N > fault"


def _at_start(flags, change=None):
    def run(user):
        with _changed(user, change):
            return _released(user, user.batch("-N3", f"{NOW}; exec daskslurm up {flags}"))

    return run


def _while_running(act, command="python hold.py"):
    def run(user):
        job = user.batch("-N3", f"exec daskslurm up -- {command}").expect("holding")
        inject = act(user, job)
        (user.directory / "fault").unlink(missing_ok=True)
        user.write("fault", str(time.time()))
        inject()
        return _released(user, job)

    return run


@contextmanager
def _changed(user, change):
    if change:
        user.lab[change[0]].shell(change[1])
    try:
        yield
    finally:
        if change:
            user.lab[change[0]].shell(change[2])


def _released(user, job):
    wait_until(lambda: job.over, "the job to end", deadline=120, pause=0.1)
    assert "(exit 0)" not in job.log, job.log
    return time.time() - float((user.directory / "fault").read_text())


def _kill(node, pattern):
    def act(user, job):
        pid = found(job.log)[pattern] if pattern == "scheduler" else user.pids(node, pattern)[0]
        return lambda: user.kill(node, pid)

    return act


def _cancel(user, job):
    return lambda: user.run(f"scancel {job.id}")


_NO_IB0 = ("node02", "ip link set ib0 down", "ip link set ib0 up")
_FIREWALL = (
    "node02",
    "nft add table inet t; nft add chain inet t c '{ type filter hook output priority 0; }';"
    "nft add rule inet t c tcp dport 8786 drop",
    "nft delete table inet t",
)
# Fault: (target in seconds, how)
FAULTS = {
    "the command exits 3": (3, _at_start(f"-- sh -c '{NOW}; exit 3'")),
    "the command does not exist": (3, _at_start("-- no-such-program")),
    "a node lacks the interface": (5, _at_start("--interface ib0", _NO_IB0)),
    "the scheduler fails at start": (5, _at_start("--scheduler-option port=1")),
    "the scheduler is killed": (5, _while_running(_kill("node01", "scheduler"))),
    "the head's agent is killed": (10, _while_running(_kill("node01", AGENT))),
    "another agent is killed": (10, _while_running(_kill("node03", AGENT))),
    "the launcher is killed": (10, _while_running(_kill("node01", "/daskslurm up"))),
    f"a node cannot reach the scheduler (time-out {TIMEOUT} s)": (
        TIMEOUT + 3,
        _at_start(f"--start-timeout {TIMEOUT} --scheduler-option port=8786", _FIREWALL),
    ),
    "workers die a second after each start": (30, _at_start("--worker-option preload=crash.py")),
    "scancel": (5, _while_running(_cancel)),
    "scancel, and the command ignores TERM": (
        15,
        _while_running(_cancel, "sh -c \"trap '' TERM; echo holding; sleep 99\""),
    ),
}


def measure(site, repeats):
    user = site.user
    user.write("crash.py", "import os, threading\ndef dask_setup(worker): threading.Timer(1, os._exit, [5]).start()")
    return {
        name: {"target": target, "seconds": statistics.median(run(user) for _ in range(repeats))}
        for name, (target, run) in FAULTS.items()
    }
