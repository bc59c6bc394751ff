import os
import tempfile

import pytest

from tests.lab import driver
from tests.lab.slurm import Lab
from tests.lab.user import User


@pytest.fixture(scope="session")
def lab():
    # Not under /tmp: each host has its own. Slurm's sockets need the path short.
    lab = Lab(tempfile.mkdtemp(prefix="daskslurm-", dir="/var/tmp"))
    try:
        lab.up(nodes=4)
        yield lab
    finally:
        lab.down()


def _at_the_login_host(lab, account="owner"):
    user = User(lab, account)
    user.share_import_cache()
    yield user
    user.leave()
    lab.wait_idle()


@pytest.fixture
def user(lab):
    yield from _at_the_login_host(lab)


@pytest.fixture(scope="class")
def class_user(lab):
    """For tests that share one cluster."""
    yield from _at_the_login_host(lab)


@pytest.fixture
def stranger(lab):
    return User(lab, "stranger")


@pytest.fixture(scope="session")
def stand_in(lab):
    return driver.build(lab.directory / "driver")


@pytest.fixture
def alter(lab):
    """alter(node, script, undo) changes a host as root, for the length of one test."""
    undoing = []

    def change(node, script, undo):
        lab[node].shell(script)
        undoing.append((node, undo))

    yield change
    for node, undo in reversed(undoing):
        lab[node].shell(undo)


@pytest.fixture
def firewall(alter):
    def add(node, rule, hook="input"):
        table = f"t{os.urandom(4).hex()}"
        chain = f"nft add chain inet {table} c '{{ type filter hook {hook} priority 0; }}'"
        alter(
            node,
            f"nft add table inet {table}; {chain}; nft add rule inet {table} c '{rule}'",
            f"nft delete table inet {table}",
        )

    return add
