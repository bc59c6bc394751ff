"""Without --lab, pytest leaves the machine as it is, even as root.

With --setup-plan, pytest lists the fixtures that it would set up and runs none, so a broken guard does no harm here.
"""

import re
import subprocess
import sys

import pytest

from tests.lab import slurm
from tests.lab.user import PROJECT

SAMPLE = "tests/cluster/test_networks.py"


def plan(*arguments, status=0):
    argv = [sys.executable, "-m", "pytest", "--setup-plan", "-p", "no:cacheprovider", *arguments]
    done = subprocess.run(argv, cwd=PROJECT, capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def fixtures(output):
    return set(re.findall(r"SETUP +\w (\w+)", output))


def test_no_test_gets_the_lab_or_the_guests_without_their_flags():
    output = plan("--long", "tests/cluster", "tests/rdma")
    assert fixtures(output) == set() and "pass --lab" in output and "pass --rdma" in output


def test_requiring_the_lab_does_not_start_it():
    assert "pass --lab" in plan("--require=slurm", SAMPLE, status=pytest.ExitCode.USAGE_ERROR)


def test_the_flag_starts_the_lab_where_it_can_run():
    assert ("lab" in fixtures(plan("--lab", SAMPLE))) == (slurm.obstacle() is None)
