"""The import cache in whole jobs."""

import os
import shutil
import sys
import time

import pytest

from daskslurm.imports import file, fill
from tests.lab import packages, slowfs
from tests.lab.user import found

pytestmark = pytest.mark.slurm
SMALL = "--device cpu --workers-per-node 1"


def held(user):
    """The test runs as root, and a cache is refused to all but its owner."""
    code = "import sys; from daskslurm.imports import file; print(*file.Cache(sys.argv[1]).paths(), sep='\\n')"
    return user.python(code, user.state / "_imports" / file.name()).splitlines()


def fill_with(user, run, endings):
    """Run jobs until the cache has a path with each ending. A short job fills for 2 s, and the next adds the rest."""
    for _ in range(3):
        run()
        paths = held(user)
        if not (missing := [end for end in endings if not any(path.endswith(end) for path in paths)]):
            return paths
    pytest.fail(f"three jobs did not cache {missing}")


def start_afresh(user):
    (user.state / "_imports").unlink()


@pytest.mark.slowfs
def test_no_change_to_an_environment_is_missed(lab, user):
    names = ["same", "upgraded", "reinstalled", "edited", "shadowed", "differing"]
    sites = {name: user.directory / "shared" / name / "site-packages" for name in names}  # each is checked apart
    for name, site in sites.items():
        packages.install(site, name, {f"{name}/__init__.py": "from .part import VALUE", f"{name}/part.py": "VALUE = 1"})
    time.sleep(fill.SETTLED_AFTER)
    arguments = f"{SMALL} {' '.join(f'--preload {name}' for name in names)} -- python versions.py {' '.join(names)}"

    def run():
        return found(user.up("-N2", arguments, {"PYTHONPATH": ":".join(map(str, sites.values()))}).wait())

    def run_unchanged():
        assert list(run().values()) == [[1] * 6] * 3

    fill_with(user, run_unchanged, [f"{site}/{name}/part.py" for name, site in sites.items()])
    for name, version in (("upgraded", "2.0"), ("reinstalled", "1.0")):
        files = {f"{name}/__init__.py": "from .part import VALUE", f"{name}/part.py": "VALUE = 2"}
        packages.install(sites[name], name, files, version)
    (sites["edited"] / "edited/part.py").write_text("VALUE = 2")
    (sites["shadowed"] / "shadowed/part").mkdir()
    (sites["shadowed"] / "shadowed/part/__init__.py").write_text("VALUE = 2")
    other = shutil.copytree(sites["differing"], user.directory / "other")
    (other / "differing/part.py").write_text("VALUE = 2")
    with slowfs.mounted(lab, lab.nodes[:2], [user.directory / "shared"]):
        lab["node02"].root("mount", "--bind", other, sites["differing"])
        assert run() == {"command": [1, 2, 2, 2, 2, 1], "node01-0": [1, 2, 2, 2, 2, 1], "node02-0": [1, 2, 2, 2, 2, 2]}


@pytest.mark.concurrent
def test_an_install_while_a_job_runs_is_seen_and_the_users_stack_is_cached(user):
    site = user.directory / "site-packages"
    packages.install(site, "late", {"late.py": "import mine, xarray; VALUE = 1"})
    user.write("mine.py", "")
    time.sleep(fill.SETTLED_AFTER)
    arguments, env = f"{SMALL} -- python versions.py late", {"PYTHONPATH": str(site)}
    paths = fill_with(
        user, lambda: user.up("-N1", arguments, env).wait(), [f"{site}/late.py", "/xarray/core/dataset.py"]
    )
    assert not [path for path in paths if os.path.dirname(path) == str(user.directory)]
    hold = user.write("hold", "")
    job = user.up("-N2", f"{arguments} added", env).ready()
    packages.install(site, "late", {"late.py": "VALUE = 2"}, "2.0")
    packages.install(site, "added", {"added.py": "VALUE = 3"})
    hold.unlink()
    assert list(found(job.wait()).values()) == [[2, 3]] * 3


@pytest.mark.slowfs
def test_other_nodes_ask_the_file_server_for_little(lab, user):
    def requests(command):
        with slowfs.mounted(lab, lab.nodes[:2], [sys.prefix], 0, 0) as counts:
            assert "import cache" not in user.batch("-N2", f"{command} {SMALL} -- true").wait()
            return counts()[1][0]

    user.up("-N1", f"{SMALL} -- true").wait()
    stock = requests("daskslurm up --import-cache off")
    assert requests("daskslurm up") < stock / 4
    assert requests("srun daskslurm up") < stock / 2


@pytest.mark.concurrent
def test_off_is_stock_python(user):
    start_afresh(user)
    look = "import distributed, sys; look = lambda: str(sys.path_hooks); print(look(), distributed.Client().run(look))"
    log = user.up("-N1", [*SMALL.split(), "--import-cache=off", "--", "python", "-c", look]).wait()
    assert log.count("zipimporter") == 2 and "Hook" not in log and not (user.state / "_imports").exists()
    assert (
        user.up("-N1", [*SMALL.split(), "--start-method=spawn", "--", "python", "-c", look]).wait().count("Hook") == 2
    )


@pytest.mark.concurrent
def test_a_damaged_and_unwritable_cache_costs_a_warning_each(user):
    start_afresh(user)
    user.run("mkdir -m 700 state/_imports")
    user.write(f"state/_imports/{file.name()}", "rubbish", 0o600)
    user.run("chmod 500 state/_imports")
    log = user.up("-N2", f"{SMALL} -- true").wait()
    assert log.count("is damaged, so it is not used") == log.count("cannot be written: Permission denied") == 1, log
    user.assert_nothing_left()
