"""Where a benchmark runs: on the lab, or on the Slurm cluster that this shell can submit to."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.lab.hosts import wait_until
from tests.lab.slurm import Lab, obstacle
from tests.lab.user import PROJECT, User


class Site:
    def __init__(self, directory, argv, sbatch_arguments, interface, user=None):
        self.directory, self.argv = directory, argv
        self.sbatch_arguments, self.interface, self.user = sbatch_arguments, interface, user
        shutil.copytree(PROJECT / "benchmarks/jobs", directory, dirs_exist_ok=True, copy_function=shutil.copy)
        shutil.copy(PROJECT / "examples/merge.py", directory)
        if user:
            os.chown(directory, user.uid, user.uid)

    def run(self, *command, deadline=3600):
        done = subprocess.run(self.argv(command), cwd=self.directory, capture_output=True, text=True, timeout=deadline)
        if done.returncode:
            raise RuntimeError(f"{command} failed:\n{done.stdout}{done.stderr}")
        return done.stdout

    def submit(self, options, script):
        (self.directory / "job.sh").write_text(f"#!/bin/bash\n{script}\n")
        fixed = ["--parsable", "--exclusive", "--mem=0", "--time=15", "--output=job.out"]
        return self.run("sbatch", *fixed, *self.sbatch_arguments, *options, "job.sh").split(";")[0].strip()

    def released(self):
        """Have all of the benchmark's jobs left the queue?"""
        return str(self.directory) not in self.run("squeue", "--me", "--noheader", "--format=%Z").splitlines()

    def wait_for_release(self, pause=0.05):
        deadline, pause = (3600, pause) if self.user else (86400, max(pause, 0.5))
        wait_until(self.released, "the jobs to end", deadline, pause)

    def batch(self, options, script):
        self.submit(options, script)
        self.wait_for_release(pause=0.5)
        return (self.directory / "job.out").read_text()


@contextmanager
def lab_site(nodes, cpus, memory=None):
    if problem := obstacle():
        sys.exit(problem)
    lab = Lab(tempfile.mkdtemp(prefix="daskslurm-", dir="/var/tmp"))
    try:
        lab.up(nodes=nodes, cpus=cpus, memory=memory or 1024 * cpus)
        user = User(lab)
        yield Site(user.directory, user.argv, [], "ib0", user)
    finally:
        lab.down()


@contextmanager
def real_site(sbatch_arguments, interface):
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=".") as directory:
        yield Site(Path(directory).resolve(), list, sbatch_arguments, interface)
