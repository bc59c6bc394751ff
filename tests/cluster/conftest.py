import os

import pytest

from tests.lab import driver
from tests.lab.slurm import Lab
from tests.lab.user import User


@pytest.fixture(scope="session")
def lab(request):
    if not request.config.getoption("lab"):
        pytest.fail("a test that uses the lab must be marked slurm, so that it runs only with --lab")
    if shared := getattr(request.config, "workerinput", None):
        yield Lab(shared["lab"])
    else:
        with Lab.running() as lab:
            yield lab


def _at_the_login_host(request, lab):
    shared = getattr(request.config, "workerinput", None)
    user = User(lab, shared["account"] if shared else "owner")
    user.share_import_cache()
    yield user
    user.leave()
    if not shared:
        lab.wait_idle()


@pytest.fixture
def user(request, lab):
    yield from _at_the_login_host(request, lab)


@pytest.fixture(scope="class")
def class_user(request, lab):
    """For tests that share one cluster."""
    yield from _at_the_login_host(request, lab)


@pytest.fixture
def stranger(lab):
    return User(lab, "stranger")


@pytest.fixture(scope="session")
def stand_in(lab):
    return driver.build(lab.new_directory())


@pytest.fixture
def alter(request, lab):
    """alter(node, script, undo) changes a host as root, for the length of one test."""
    assert not request.node.get_closest_marker("concurrent"), "a test that changes a host must have the lab to itself"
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
