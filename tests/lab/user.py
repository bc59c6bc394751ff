"""An ordinary user at the lab's login host, and the jobs that they submit."""

import json
import os
import pty
import re
import select
import shlex
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tests.lab.hosts import wait_until
from tests.lab.slurm import ACCOUNTS

PROJECT = Path(__file__).parents[2]
DEADLINE = 120


def words(value):
    return shlex.split(value) if isinstance(value, str) else list(map(str, value))


def found(output):
    """What a job printed after `FOUND`, as JSON."""
    lines = re.findall(r"^FOUND (.*)$", output, re.MULTILINE)
    assert lines, output
    return json.loads(lines[-1])


class User:
    """Works in a fresh directory that holds sbatch/, examples/ and the scripts of tests/jobs."""

    def __init__(self, lab, account="owner"):
        self.lab, self.account, self.uid = lab, account, ACCOUNTS[account]
        self.directory = Path(tempfile.mkdtemp(dir=lab.home(account)))
        for source, name in (
            (PROJECT / "tests/jobs", "."),
            (PROJECT / "sbatch", "sbatch"),
            (PROJECT / "examples", "examples"),
        ):
            shutil.copytree(source, self.directory / name, dirs_exist_ok=True)
        for path in (self.directory, *self.directory.rglob("*")):
            os.chown(path, self.uid, self.uid)
        self.state = self.directory / "state"
        self.env = {"DASKSLURM_HOME": str(self.state)}
        self._started = []

    def share_import_cache(self):
        """With the account's earlier tests, so that not every job is an environment's first."""
        shared = self.lab.home(self.account) / "imports"
        for directory in (shared, self.state):
            directory.mkdir(0o700, exist_ok=True)
            os.chown(directory, self.uid, self.uid)
        (self.state / "_imports").symlink_to(shared)

    def write(self, name, content, mode=0o644):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
        path.chmod(mode)
        os.chown(path, self.uid, self.uid)
        return path

    def argv(self, command, env=None, host=None):
        return self.lab.as_user(words(command), self.account, self.directory, self.env | (env or {}), host)

    def run(self, command, status=0, env=None, host=None, deadline=DEADLINE):
        """Returns standard output and standard error, together."""
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(self.argv(command, env, host), **streams, text=True, timeout=deadline)
        assert status is None or done.returncode == status, f"exit {done.returncode}:\n{done.stdout}"
        return done.stdout

    def python(self, code, *arguments, **options):
        return self.run(["python", "-c", code, *arguments], **options)

    def terminal(self, command, env=None):
        self._started.append(Terminal(self.argv(["setsid", "--ctty", "--wait", *words(command)], env)))
        return self._started[-1]

    def sbatch(self, arguments, env=None):
        return Job(self, self.run(["sbatch", "--parsable", *words(arguments)], env=env).split()[-1])

    def batch(self, options, script, env=None):
        return self.sbatch([*words(options), self.write("job.sh", f"#!/bin/bash\n{script}\n")], env)

    def up(self, options, arguments="", env=None):
        return self.batch(options, shlex.join(["exec", "daskslurm", "up", *words(arguments)]), env)

    def pids(self, node, pattern):
        return [pid for pid, line in self.lab[node].processes(self.uid).items() if re.search(pattern, line)]

    def kill(self, node, pid, signal="KILL"):
        self.lab[node].root("kill", f"-{signal}", str(pid))

    def leftovers(self, nodes=None):
        left = [str(path) for path in self.state.glob("*/*/scheduler.json")]
        for node in nodes or self.lab.nodes:
            left += [f"{node.name}: {line}" for line in node.processes(self.uid).values()]
            left += map(str, self._own(node.tmp.glob("dask*")))
            left += map(str, self._own(node.shared_memory.iterdir()))
        return left

    def _own(self, paths):
        for path in paths:
            with suppress(FileNotFoundError):
                if path.lstat().st_uid == self.uid:
                    yield path

    def assert_nothing_left(self, nodes=None):
        wait_until(lambda: not self.leftovers(nodes), lambda: f"these to go: {self.leftovers(nodes)}", deadline=20)

    def leave(self):
        self.run(["scancel", f"--user={self.account}"])
        for terminal in self._started:
            terminal.hang_up()
        wait_until(lambda: not self.run("squeue --me -h"), "the user's jobs to end", deadline=DEADLINE)
        for path in (path for node in self.lab.nodes for path in self._own(node.tmp.glob("dask*"))):
            shutil.rmtree(path, ignore_errors=True)
        for path in (path for node in self.lab.nodes for path in self._own(node.shared_memory.glob("sem.*"))):
            path.unlink(missing_ok=True)  # Dask's own workers leave these when they are cancelled.


class Job:
    def __init__(self, user, job_id):
        self.user, self.id = user, job_id
        self.directory = user.state / "lab" / job_id
        self.scheduler_file = self.directory / "scheduler.json"
        self.output = user.directory / f"slurm-{job_id}.out"
        self._asked = 0.0

    @property
    def log(self):
        return self.output.read_text(errors="replace") if self.output.exists() else ""

    def field(self, name):
        return re.search(rf"\b{name}=(\S*)", self.user.lab.login.root("scontrol", "show", "job", self.id))[1]

    @property
    def over(self):
        return self.field("JobState") not in (
            "PENDING",
            "CONFIGURING",
            "RUNNING",
            "SIGNALING",
            "RESIZING",
            "COMPLETING",
        )

    def _has_ended(self):
        """Asking Slurm takes CPU time from the job, so it is asked once a second while the job's script runs."""
        script_runs = any(self.user.lab.directory.glob(f"hosts/*/spool/job{self.id:0>5}"))
        if time.monotonic() - self._asked < (1 if script_runs else 0.1):
            return False
        self._asked = time.monotonic()
        return self.over

    def record(self, name, run=1):
        return json.loads((self.directory / f"run-{run}/{name}.json").read_text())

    def node_log(self, node, run=1):
        return (self.directory / f"run-{run}/{node}.log").read_text()

    def expect(self, text, deadline=DEADLINE):
        wait_until(lambda: text in self.log or self._has_ended(), lambda: f"{text!r} in:\n{self.log}", deadline)
        assert text in self.log, self.log
        return self

    def ready(self):
        return self.expect("daskslurm: ready in")

    def wait(self, status=0, deadline=DEADLINE):
        """Returns the job log."""
        wait_until(self._has_ended, lambda: f"job {self.id} to end:\n{self.log}", deadline)
        assert status is None or self.field("ExitCode") == f"{status}:0", f"{self.field('ExitCode')}\n{self.log}"
        return self.log


class Terminal:
    def __init__(self, argv):
        self._near, far = pty.openpty()
        self.process = subprocess.Popen(argv, stdin=far, stdout=far, stderr=far)
        os.close(far)
        self._shown = b""

    @property
    def shown(self):
        with suppress(OSError):  # EIO, once the far end has closed
            while select.select([self._near], [], [], 0)[0] and (chunk := os.read(self._near, 65536)):
                self._shown += chunk
        return self._shown.decode(errors="replace").replace("\r", "")

    def type(self, keys):
        os.write(self._near, keys.encode())

    def expect(self, text):
        wait_until(lambda: text in self.shown, lambda: f"{text!r} in:\n{self.shown}", DEADLINE)

    def wait(self, status=0):
        wait_until(
            lambda: (self.shown, self.process.poll())[1] is not None, lambda: f"an end to:\n{self.shown}", DEADLINE
        )
        assert self.process.returncode == status, self.shown
        return self.shown

    def hang_up(self):
        if self._near is not None:
            os.close(self._near)
        self._near = None
        self.process.wait(DEADLINE)
