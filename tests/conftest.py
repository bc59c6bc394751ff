import os
import shutil
import signal
from contextlib import ExitStack
from importlib.util import find_spec

import pytest
from hypothesis import settings

from daskslurm.node.nvidia import find_gpus
from tests.lab import clusters, guests, image, slowfs, slurm

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=300)
settings.load_profile("seeded")

# A shell ignores these in what it starts in the background, and every program that a test starts would inherit that.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)


def pytest_addoption(parser):
    parser.addoption("--lab", action="store_true", help="start the Slurm lab, which makes cgroups, mounts and devices")
    parser.addoption("--long", action="store_true", help="also run the long checks, and others at their full size")
    parser.addoption("--rdma", action="store_true", help="also boot the Soft-RoCE guests")
    parser.addoption("--require", default="", help="markers, with commas, whose tests fail where they would skip")


def _obstacles(config):
    rapids = all(map(find_spec, ("dask_cuda", "distributed_ucxx")))
    no_rapids = None if rapids else "needs dask-cuda and distributed-ucxx: install daskslurm[cu12]"
    jupyter = find_spec("dask_labextension") and shutil.which("chromedriver")
    no_jupyter = None if jupyter else "needs daskslurm[jupyter], chromium and chromium-driver"
    no_lab = None if config.getoption("lab") else "the Slurm lab changes this machine, as root: pass --lab"
    return {
        "slurm": lambda: no_lab or slurm.obstacle(),
        "slurmdbd": lambda: no_lab or clusters.obstacle(),
        "slowfs": lambda: no_lab or slowfs.obstacle(),
        "apptainer": lambda: no_lab or image.obstacle(),
        "jupyter": lambda: no_lab or no_jupyter,
        "rapids": lambda: no_rapids,
        "rdma": lambda: (no_rapids or guests.obstacle()) if config.getoption("rdma") else "slow: pass --rdma",
        "long": lambda: None if config.getoption("long") else "slow: pass --long",
        "gpu": lambda: no_rapids or (None if find_gpus(None)[0] and find_spec("cupy") else "needs a GPU, and CuPy"),
    }


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    for marker, obstacle in _obstacles(config).items():
        marked = [item for item in items if item.get_closest_marker(marker)]
        if marked and (reason := obstacle()):
            if marker in config.getoption("require").split(","):
                raise pytest.UsageError(f"the {marker} tests are required, but: {reason}")
            for item in marked:
                item.add_marker(pytest.mark.skip(reason=reason))
    if hasattr(config, "workerinput"):
        for item in items:
            if item.get_closest_marker("slurm") and not item.get_closest_marker("concurrent"):
                item.add_marker(pytest.mark.skip(reason="needs the lab to itself: run it without -n"))


_SHARED_LAB = pytest.StashKey[slurm.Lab]()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config, specs):
    """With pytest-xdist's -n, all of its workers use one lab."""
    if not config.getoption("lab") or slurm.obstacle():
        return
    if len(specs) > len(slurm.OWNERS):
        raise pytest.UsageError(f"the lab has accounts for at most -n {len(slurm.OWNERS)}")
    stack = ExitStack()
    config.add_cleanup(stack.close)
    config.stash[_SHARED_LAB] = stack.enter_context(slurm.Lab.running())


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    if lab := node.config.stash.get(_SHARED_LAB, None):
        number = int(node.gateway.id.removeprefix("gw"))
        node.workerinput |= {"lab": str(lab.directory), "account": slurm.OWNERS[number]}


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A state directory of the test's own, away from the user's config and from any job."""
    for name in [name for name in os.environ if name.startswith(("DASK", "SLURM"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("DASKSLURM_HOME", str(tmp_path / "state"))
    (tmp_path / "state").mkdir()
    return tmp_path / "state"
