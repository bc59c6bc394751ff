"""The import cache, in real Python processes, on a site-packages of the test's own."""

import json
import os
import py_compile
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from daskslurm import mounts
from daskslurm.imports import check, file, fill, hook, places, pruning

PROGRAM = """
import contextlib, json, sys
from daskslurm.imports import hook, metadata
opened, fingerprints = [], json.loads(sys.argv[2])
with contextlib.ExitStack() as starting:
    if fingerprints is not None:
        starting.enter_context(hook.current.starting(fingerprints))
        starting.enter_context(metadata.from_cache(hook.current))
    sys.addaudithook(lambda event, of: event in ("open", "os.listdir") and opened.append(str(of[0])))
    exec(sys.argv[1])
print(json.dumps([found, opened]))
"""
VALUE = "import sea.tide; found = sea.tide.VALUE"


class Environment:
    def __init__(self, directory):
        self.site, self.own = directory / "site-packages", directory / "own"
        self.cache, self.journal = directory / "cache" / file.name(), directory / "spill/imports"
        self.own.mkdir()
        self.journal.parent.mkdir(0o700)
        self.journal.touch(0o600)
        self.write({"sea/__init__.py": "", "sea/tide.py": "VALUE = 1"})
        self.opened = []

    def write(self, files):
        for name, content in files.items():
            (self.site / name).parent.mkdir(parents=True, exist_ok=True)
            (self.site / name).write_text(content)

    def fingerprints(self):
        return check.fingerprints(hook.Hook(str(self.cache), str(self.journal), [f"{self.site}/"]))

    def python(self, code=VALUE, fingerprints=None, cached=True, flags=()):
        """What `code` sets `found` to. With `fingerprints`, it runs as a fork server's imports do."""
        environ = os.environ | {"PYTHONPATH": f"{self.own}:{self.site}"}
        if cached:
            environ[hook.VARIABLE] = json.dumps([str(self.cache), str(self.journal), [f"{self.site}/"]])
        argv = [sys.executable, "-P", "-B", *flags, "-c", PROGRAM, code, json.dumps(fingerprints)]
        done = subprocess.run(argv, env=environ, capture_output=True, text=True, timeout=60)
        assert (done.returncode, done.stderr) == (0, "")
        found, opened = json.loads(done.stdout)
        self.opened = [path for path in opened if path.startswith(f"{self.site}/") and "__pycache__" not in path]
        return found

    def fill(self):
        time.sleep(0.02)
        fill.CacheWriter(str(self.cache), fill.read_journal(self.journal)).write()

    def learn(self, code=VALUE):
        self.python(code, fingerprints={})
        self.fill()

    def held(self):
        return {path.removeprefix(f"{self.site}/") for path in file.Cache(str(self.cache)).paths()}


@pytest.fixture
def env(tmp_path, monkeypatch):
    monkeypatch.setattr(fill, "SETTLED_AFTER", 0.01)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(mounts, "table", lambda: f"disk / ext4 rw 0 0\nserver {tmp_path}/site-packages nfs4 rw 0 0")
    return Environment(tmp_path)


def test_a_later_process_opens_no_module_and_a_checked_one_no_directory(env):
    env.learn()
    assert f"{env.site}/sea/tide.py" in env.opened
    assert env.python() == 1 and env.opened == [f"{env.site}/sea"]
    assert env.python(fingerprints=env.fingerprints()) == 1 and env.opened == []


def edit_keeping_size_and_time(env):
    before = (env.site / "sea/tide.py").stat()
    env.write({"sea/tide.py": "VALUE = 2"})
    os.utime(env.site / "sea/tide.py", ns=(before.st_atime_ns, before.st_mtime_ns))


def replace_package(env):
    shutil.rmtree(env.site / "sea")
    env.write({"sea/__init__.py": "", "sea/tide.py": "VALUE = 2"})


def shadow_with_a_package(env):
    env.write({"sea/tide/__init__.py": "VALUE = 2"})


def shadow_from_an_earlier_directory(env):
    shutil.copytree(env.site / "sea", env.own / "sea")
    (env.own / "sea/tide.py").write_text("VALUE = 2")


@pytest.mark.parametrize(
    "change", [edit_keeping_size_and_time, replace_package, shadow_with_a_package, shadow_from_an_earlier_directory]
)
def test_a_change_is_seen_at_once_and_then_cached(env, change):
    env.learn()
    change(env)
    assert env.python() == env.python(fingerprints=env.fingerprints()) == 2
    env.fill()
    assert env.python(fingerprints=env.fingerprints()) == 2 and env.opened == []


def test_an_outdated_pyc_is_not_copied(env):
    compiled = Path(py_compile.compile(env.site / "sea/tide.py"))
    time.sleep(0.02)
    edit_keeping_size_and_time(env)
    env.learn()
    compiled.unlink()
    assert env.python() == 2 and f"{env.site}/sea/tide.py" not in env.opened


def test_a_module_beside_the_script_beats_one_that_the_cache_loads(env):
    child = "import multiprocessing as m\nif __name__ == '__main__': m.get_context('spawn').Process().start()"
    (env.own / "json.py").write_text("print('mine')")
    (env.own / "script.py").write_text(f"import json\n{child}")
    environ = os.environ | {hook.VARIABLE: json.dumps([str(env.cache), "", []])}
    assert subprocess.check_output([sys.executable, env.own / "script.py"], env=environ, timeout=60) == b"mine\n" * 2


def test_a_removed_module_is_gone_and_leaves_the_cache(env):
    env.learn()
    (env.site / "sea/tide.py").unlink()
    assert env.python("import importlib.util as u; found = u.find_spec('sea.tide')", env.fingerprints()) is None
    env.fill()
    assert "sea/tide.py" not in env.held() and env.fingerprints()


def test_an_install_after_the_check_breaks_its_fingerprint(env):
    env.learn()
    fingerprints = env.fingerprints()
    replace_package(env)
    assert env.python(fingerprints=fingerprints) == 2


def test_a_mount_inside_a_root_breaks_its_fingerprint(env, monkeypatch):
    env.learn()
    assert env.fingerprints() == (fingerprints := env.fingerprints())
    table = mounts.table()
    monkeypatch.setattr(mounts, "table", lambda: f"{table}\ndisk {env.site}/sea ext4 rw 0 0")
    assert env.fingerprints() != fingerprints


@pytest.mark.parametrize("then", ["starting.close()", "import importlib; importlib.invalidate_caches()"])
def test_the_check_holds_only_while_a_fork_server_starts(env, then):
    env.learn()
    edit = f"open({str(env.site / 'sea/tide.py')!r}, 'w').write('VALUE = 22')"
    assert env.python(f"import sea; {edit}; {then}; {VALUE}", env.fingerprints()) == 22


def test_a_reload_and_a_late_load_see_an_edit(env):
    env.learn()
    edit = f"open({str(env.site / 'sea/tide.py')!r}, 'w').write('VALUE = %d')"
    late = "import importlib.util as u; spec = u.find_spec('sea.tide'); module = u.module_from_spec(spec)"
    assert env.python(f"{late}; {edit % 22}; spec.loader.exec_module(module); found = module.VALUE") == 22
    env.learn()
    assert env.python(f"import importlib, sea.tide; {edit % 333}; found = importlib.reload(sea.tide).VALUE") == 333


def test_a_file_that_has_only_just_changed_is_not_cached(env, monkeypatch):
    monkeypatch.setattr(fill, "SETTLED_AFTER", 60)
    env.learn()
    assert not list(env.cache.parent.iterdir())


def test_own_directories_and_links_to_them_are_never_cached(env):
    (env.own / "linked").mkdir()
    for name in ("mine.py", "single.py", "linked/__init__.py"):
        (env.own / name).write_text("VALUE = 1")
    (env.site / "editable").symlink_to(env.own / "linked")
    (env.site / "one_file.py").symlink_to(env.own / "single.py")
    code = "import mine, editable, one_file, sea; found = mine.VALUE + editable.VALUE + one_file.VALUE"
    env.learn(code)
    assert env.held() == {"", "sea/", "sea/__init__.py"}
    fingerprints = env.fingerprints()
    for name in ("mine.py", "single.py", "linked/__init__.py"):
        (env.own / name).write_text("VALUE = 10")
    assert fingerprints and env.python(code, fingerprints) == 30


LOOKS = """
import importlib.metadata, importlib.resources, inspect, pickle, pkgutil, traceback, cloudpickle, sea.tide, space.part
def trace(code):
    try:
        exec(code)
    except Exception:
        return traceback.format_exc()
spec = sea.tide.__spec__
found = [
    *(sea.tide.__file__, sea.tide.__cached__, sea.__path__, list(space.__path__), str(type(spec.loader))),
    *(vars(spec.loader), inspect.getsource(sea.tide.Wave), inspect.getsourcefile(sea.tide.Wave.fall)),
    *(importlib.resources.files(sea).joinpath("depth.txt").read_text(), pkgutil.get_data("sea", "depth.txt").decode()),
    [one.value for one in importlib.metadata.entry_points(group="seas")], importlib.metadata.version("sea"),
    [one.name for one in pkgutil.iter_modules(sea.__path__)],
    [dumps(one).hex() for dumps in (pickle.dumps, cloudpickle.dumps) for one in (sea.tide.Wave(), spec.loader)],
    [trace(f"import sea.{name}") for name in ("raises", "unparsable", "absent")], trace("sea.tide.Wave().fall()"),
]
"""


def test_modules_look_as_they_do_to_plain_python(env):
    env.write(
        {
            "sea/tide.py": "class Wave:\n    def fall(self):\n        return 1 / 0\n",
            "sea/raises.py": "1 / 0",
            "sea/unparsable.py": "1 +",
            "sea/depth.txt": "deep",
            "space/part.py": "",
            "sea-1.0.dist-info/METADATA": "Name: sea\r\nVersion: 1.0\r\n",
            "sea-1.0.dist-info/entry_points.txt": "[seas]\nnorth = sea.tide:Wave\n",
            "bare-1.0.dist-info/METADATA": "Name: bare\nVersion: 1.0\n",
        }
    )
    env.learn(LOOKS)
    assert {"sea/raises.py", "space/part.py", "sea-1.0.dist-info/entry_points.txt"} <= env.held()
    assert env.python(LOOKS, cached=False) == env.python(LOOKS) == env.python(LOOKS, env.fingerprints())
    assert not [path for path in env.opened if "dist-info" in path]


def test_a_python_that_compiles_otherwise_does_not_use_it(env):
    env.write({"sea/tide.py": "VALUE = __debug__"})
    env.learn()
    assert env.python(flags=["-O"]) is False


def give_away(path):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.chown(path, 61002, 61002)


def link_in_its_place(path):
    path.symlink_to(path.rename(path.with_name("elsewhere")))


def pipe_in_its_place(path):
    path.unlink()
    os.mkfifo(path, 0o600)


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda path: path.chmod(0o620), "is open to other accounts"),
        (lambda path: path.chmod(0o604), "is open to other accounts"),
        (give_away, "belongs to another account"),
        (link_in_its_place, "cannot be read"),
        (pipe_in_its_place, "is not a plain file"),
        (lambda path: path.write_bytes(b""), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "is damaged"),
        (lambda path: path.write_bytes(b"dsimport" + b"\xff" * 100), "is damaged"),
    ],
)
def test_a_spoilt_file_is_refused_and_then_replaced(env, spoil, problem):
    env.learn()
    spoil(env.cache)
    assert file.Cache(str(env.cache)).problem.startswith(problem)
    assert env.python(fingerprints=env.fingerprints()) == 1 and f"{env.site}/sea/tide.py" in env.opened
    env.fill()
    assert env.python(fingerprints=env.fingerprints()) == 1 and env.opened == []


@pytest.mark.parametrize("spoil", [lambda path: path.chmod(0o770), give_away])
def test_a_directory_that_others_can_reach_is_neither_read_nor_written(env, spoil):
    env.learn()
    spoil(env.cache.parent)
    assert env.python() == 1 and f"{env.site}/sea/tide.py" in env.opened
    with pytest.raises(file.Refused):
        env.fill()


def test_a_damaged_entry_is_read_from_its_file_and_mended(env):
    env.learn()
    env.journal.write_bytes(b"")
    env.cache.write_bytes(env.cache.read_bytes().replace(b"VALUE", b"WRONG"))
    assert env.python(fingerprints=env.fingerprints()) == 1 and env.opened == [f"{env.site}/sea/tide.py"]
    env.fill()
    assert env.python(fingerprints=env.fingerprints()) == 1 and env.opened == []


def test_a_program_may_close_and_reuse_the_caches_descriptor(env):
    env.learn()
    assert env.python(f"import os; os.closerange(3, 99); kept = open(os.__file__); {VALUE}") == 1


def test_racing_writers_never_show_a_reader_half_a_file(env):
    env.write({f"sea/m{number}.py": f"TEXT = {'x' * 200_000!r}" for number in range(8)})
    env.learn()

    def write_and_read(number):
        for _ in range(10):
            fill.CacheWriter(str(env.cache), {f"{env.site}/sea/m{number}.py": False}).write()
            cache = file.Cache(str(env.cache))
            assert f"{env.site}/sea/tide.py" in cache.paths()
            assert all(cache.read(cache.entry(path)) for path in cache.paths())

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write_and_read, range(8)))
    assert list(env.cache.parent.iterdir()) == [env.cache] and "sea/tide.py" in env.held()


def test_a_full_cache_keeps_what_fork_servers_use(env, monkeypatch):
    monkeypatch.setattr(file, "MOST_BYTES", 100_000)
    env.write({f"sea/m{number}.py": f"TEXT = {'x' * 30_000!r}" for number in range(5)})
    env.python("import sea.m0, sea.m1, sea.m2, sea.m3, sea.m4; found = 0")
    env.learn()
    assert 60_000 < env.cache.stat().st_size <= 100_000 and "sea/tide.py" in env.held()


def test_with_no_news_the_file_is_not_written_again(env):
    env.write({"bare-1.0.dist-info/METADATA": "Name: bare\nVersion: 1.0\n"})
    code = f"import importlib.metadata; importlib.metadata.entry_points(); {VALUE}"
    env.learn(code)
    before = env.cache.stat()
    env.fill()
    assert os.path.samestat(before, env.cache.stat())
    env.journal.write_bytes(b"")
    env.python(code, fingerprints={})
    assert not env.journal.read_bytes()


def test_pruning_takes_only_our_old_or_surplus_files(tmp_path, monkeypatch):
    monkeypatch.setattr(pruning, "MOST_BYTES", 250)
    days = {"0000000a.cache": 40, "0000000b.cache": 1, "0000000c.cache": 2, "notes": 90}
    days |= {"0000000a.cache.old.draft": 1, "0000000a.cache.new.draft": 0}
    for name, age in days.items():
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (time.time() - age * 86400,) * 2)
    pruning.prune(str(tmp_path / "0000000a.cache"))
    assert set(days) - set(os.listdir(tmp_path)) == {"0000000c.cache", "0000000a.cache.old.draft"}
    os.utime(tmp_path / "0000000b.cache", (time.time() - 31 * 86400,) * 2)
    pruning.prune(str(tmp_path / "0000000d.cache"))
    assert [path.name for path in tmp_path.glob("*.cache")] == ["0000000a.cache"]


@pytest.mark.parametrize(
    ("packages", "home", "cached"),
    [("lustre", "nfs4", True), ("xfs", "nfs4", False), ("fuse.squashfuse_ll", "nfs4", False), ("xfs", "xfs", True)],
)
def test_only_a_cache_that_can_be_faster_is_used(env, monkeypatch, packages, home, cached):
    monkeypatch.setattr(mounts, "table", lambda: f"a {env.site} {packages} rw 0 0\nb {env.cache.parent} {home} rw 0 0")
    monkeypatch.setattr(sys, "path", [str(env.own), "", str(env.site), str(Path("/absent/site-packages"))])
    assert places.roots(str(env.cache.parent)) == [f"{env.site}/"] * cached
