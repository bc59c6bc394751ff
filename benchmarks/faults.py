"""Seconds from a fault until the nodes are free. For a fault at start, from the job's start. Lab only."""

import statistics
import time
from contextlib import contextmanager
from importlib.util import find_spec

from tests.lab.hosts import wait_until
from tests.lab.user import found

AGENT = r"^\S*python\S* -P -m daskslurm.agent"
TIMEOUT = 6
NOW = "date +%s.%N > fault"
# Python reads sitecustomize.py at start, on every node.
ON_NODE_2 = "import platform, socket, time\nif socket.gethostname() == 'node02': "


def _at_start(flags, status, change=None, site=""):
    def run(user):
        user.write("site/sitecustomize.py", site)
        env = {"PYTHONPATH": str(user.directory / "site")} if site else None
        with _changed(user, change):
            return _released(user, user.batch("-N3", f"{NOW}; exec daskslurm up {flags}", env), status)

    return run


def _while_running(act, status, command="python hold.py"):
    def run(user):
        job = user.batch("-N3", f"exec daskslurm up -- {command}").expect("holding")
        inject = act(user, job)
        _mark(user)
        inject()
        return _released(user, job, status)

    return run


@contextmanager
def _changed(user, change):
    if change:
        node, do, undo = (part.replace("HERE", str(user.directory)) for part in change)
        user.lab[node].shell(do)
    try:
        yield
    finally:
        if change:
            user.lab[node].shell(undo)


def _mark(user):
    user.write("fault", str(time.time()))


def _since_fault(user):
    return time.time() - float((user.directory / "fault").read_text())


def _released(user, job, status):
    """`status` is None where nobody is left to print one."""
    wait_until(lambda: job.over, "the job to end", deadline=120, pause=0.1)
    assert f"(exit {status})" in job.log if status else "(exit 0)" not in job.log, job.log
    return _since_fault(user)


def _kill(node, pattern):
    def act(user, job):
        pid = found(job.log).get(pattern) or user.pids(node, pattern)[0]
        return lambda: user.kill(node, pid)

    return act


def _cancel(user, job):
    return lambda: user.run(f"scancel {job.id}")


def _expire(user, job):
    """Slurm looks at limits twice a minute, so the fault is when it acts."""
    user.lab.login.root("scontrol", "update", f"jobid={job.id}", "endtime=now+1")
    wait_until(lambda: "DUE TO TIME LIMIT" in job.log, "the time limit", deadline=120, pause=0.02)
    return lambda: None


def _interrupt(user):
    terminal = user.terminal("salloc -N3 daskslurm up -- python hold.py")
    terminal.expect("holding")
    _mark(user)
    terminal.type("\x03")
    terminal.wait(130)
    wait_until(lambda: not user.run("squeue --me -h"), "the job to end", deadline=120, pause=0.1)
    return _since_fault(user)


def _covered(path, options="ro"):
    return "node02", f"mount -t tmpfs -o {options} tmpfs {path}", f"umount -l {path}"


_NO_IB0 = ("node02", "ip link set ib0 down", "ip link set ib0 up")
_FIREWALL = (
    "node02",
    "nft add table inet t; nft add chain inet t c '{ type filter hook output priority 0; }';"
    "nft add rule inet t c tcp dport 8786 drop",
    "nft delete table inet t",
)
_SMALL_DISK = ("node01", *_covered("HERE/scratch", "size=20m,mode=1777")[1:])
_FILL = f"sh -c 'cat /dev/zero > scratch/filler; {NOW}; exit 1'"
_WITHIN = f"--start-timeout {TIMEOUT}"
# Fault: (target in seconds, how)
FAULTS = {
    "the command exits 3": (3, _at_start(f"-- sh -c '{NOW}; exit 3'", 3)),
    "the command is killed": (3, _while_running(_kill("node01", "command"), 137)),
    "the command does not exist": (3, _at_start("-- no-such-program", 127)),
    "a node lacks the interface": (5, _at_start("--interface ib0", 69, _NO_IB0)),
    "a node lacks a package": (5, _at_start("", 69, _covered(*find_spec("distributed").submodule_search_locations))),
    "a node lacks a writable directory": (5, _at_start("--local-directory scratch", 69, _covered("HERE/scratch"))),
    "a node has another Python": (5, _at_start("", 69, site=ON_NODE_2 + "platform.python_version = lambda: '3.99.0'")),
    "the scheduler fails at start": (5, _at_start("--scheduler-option port=1", 70)),
    "the scheduler is killed": (5, _while_running(_kill("node01", "scheduler"), 70)),
    "the head's agent is killed": (10, _while_running(_kill("node01", AGENT), 70)),
    "another agent is killed": (10, _while_running(_kill("node03", AGENT), 70)),
    "the launcher is killed": (10, _while_running(_kill("node01", "/daskslurm up"), None)),
    "a node cannot reach the scheduler": (
        TIMEOUT + 3,
        _at_start(f"{_WITHIN} --scheduler-option port=8786", 75, _FIREWALL),
    ),
    "a node does not see the run directory": (TIMEOUT + 3, _at_start(_WITHIN, None, _covered("HERE/state"))),
    "a node never starts": (TIMEOUT + 3, _at_start(_WITHIN, 75, site=ON_NODE_2 + "time.sleep(999)")),
    "workers die a second after each start": (30, _at_start("--worker-option preload=crash.py", 70)),
    "scancel": (5, _while_running(_cancel, 143)),
    "Ctrl-C": (5, _interrupt),
    "the time limit": (5, _while_running(_expire, 124)),
    "scancel, and the command ignores TERM": (
        15,
        _while_running(_cancel, 143, "sh -c \"trap '' TERM; echo holding; sleep 99\""),
    ),
    "the spill disk is full": (15, _at_start(f"--local-directory scratch -- {_FILL}", 1, _SMALL_DISK)),
}


def measure(site, repeats):
    user = site.user
    user.run("mkdir -p scratch state")
    user.write("crash.py", "import os, threading\ndef dask_setup(worker): threading.Timer(1, os._exit, [5]).start()")
    return {
        name: {"target": target, "seconds": statistics.median(run(user) for _ in range(repeats))}
        for name, (target, run) in FAULTS.items()
    }
