from importlib.machinery import PathFinder
from pathlib import Path

import pytest

from daskslurm import mounts
from daskslurm.node import cgroup, software, spill


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content.replace("ROOT", str(root)))


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/cgroup": "0::/slurm/job_7/step_0/task_0",
            "proc/mountinfo": "1 1 0:1 / ROOT/cg rw - cgroup2 cgroup2 rw",
            "cg/slurm/job_7/memory.max": "1000",
            "cg/slurm/job_7/step_0/task_0/memory.max": "max",
            "cg/slurm/job_7/step_0/memory.events": "oom 5\noom_kill 2",
        },
        {
            "proc/cgroup": "4:memory:/job_7/step_0\n0::/",
            "proc/mountinfo": "1 1 0:1 / ROOT/cg rw - cgroup cgroup rw,memory\n"
            "2 1 0:2 / ROOT/unified rw - cgroup2 none rw",
            "cg/memory.limit_in_bytes": "9223372036854771712",
            "cg/job_7/step_0/memory.limit_in_bytes": "1000",
            "cg/job_7/step_0/memory.oom_control": "oom_kill_disable 0\noom_kill 2",
        },
        {
            "proc/cgroup": "0::/docker/abc",
            "proc/mountinfo": "1 1 0:1 /docker/abc ROOT/cg rw - cgroup2 cgroup2 rw",
            "cg/memory.max": "1000",
            "cg/memory.events": "oom_kill 2",
        },
    ],
    ids=["version 2", "version 1", "container"],
)
def test_cgroups(tmp_path, files):
    write(tmp_path, files)
    assert (cgroup.memory_limit(tmp_path / "proc"), cgroup.oom_kills(tmp_path / "proc")) == (1000, 2)


@pytest.mark.parametrize(
    ("version", "missing", "problem"),
    [
        ("1.20.1", "", ""),
        ("1.13.1", "", "1.19 or newer"),
        ("1.20.1", "lib/libucp.so", "lacks the unversioned libucp.so"),
    ],
)
def test_a_sites_ucx_is_found_on_path(tmp_path, monkeypatch, version, missing, problem):
    names = ["lib/libucp.so.0", "lib/libucp.so", "lib/libuct.so", "lib/libucs.so", "lib/ucx/libuct_ib.so.0"]
    write(tmp_path, {name: "" for name in names if name != missing})
    write(tmp_path, {"bin/ucx_info": f"#!/bin/sh\necho '# Library version: {version}'"})
    (tmp_path / "bin/ucx_info").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    for ucx in (software.find_ucx(None), software.find_ucx(str(tmp_path))):
        assert problem in ucx.problem and ucx.verbs == (not problem)


@pytest.mark.rapids
@pytest.mark.parametrize(
    ("modules", "cuda", "sites"), [(["ib"], False, True), (["ib"], True, False), (["ib", "cuda"], True, True)]
)
def test_gpu_workers_get_the_wheels_ucx_if_the_sites_has_no_cuda(tmp_path, monkeypatch, modules, cuda, sites):
    names = ["libucp.so", "libuct.so", "libucs.so", *(f"ucx/libuct_{name}.so" for name in modules)]
    write(tmp_path, {f"lib/{name}": "" for name in names} | {"bin/ucx_info": "#!/bin/sh"})
    (tmp_path / "bin/ucx_info").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    ucx = software.find_ucx(None, cuda=cuda)
    assert (bool(ucx.libraries), "built without CUDA" in ucx.problem) == (sites, not sites)


def test_a_package_is_not_given_the_version_of_its_namesake(tmp_path, monkeypatch):
    installed = ["cupy_cuda12x-14.0", "numba_cuda-0.2", "rmm_cu13-26.10"]
    write(tmp_path, {f"{name}.dist-info/METADATA": "" for name in installed})
    write(tmp_path, {f"{name}/__init__.py": "" for name in ("cupy", "numba", "rmm")})
    monkeypatch.setattr(software, "find_spec", lambda name: PathFinder.find_spec(name, [str(tmp_path)]))
    assert software.find_versions().items() >= {"cupy": "14.0", "numba": "unknown", "rmm": "26.10"}.items()


@pytest.mark.parametrize(("ucxx", "accepted"), [("0.49.0", True), ("0.51.1", True), ("0.52.0", False)])
def test_older_rapids_accepts_an_older_ucx(tmp_path, ucxx, accepted):
    write(tmp_path, dict.fromkeys(["lib/libucp.so", "lib/libuct.so", "lib/libucs.so"], ""))
    write(tmp_path, {"bin/ucx_info": "#!/bin/sh\necho '# Library version: 1.18.1'"})
    (tmp_path / "bin/ucx_info").chmod(0o755)
    ucx = software.find_ucx(str(tmp_path), software.oldest_ucx({"distributed_ucxx": ucxx}))
    assert (not ucx.problem) == accepted


def test_the_spill_directory_avoids_memory_unless_asked(tmp_path, monkeypatch):
    assert spill.find_disk("/dev/shm/mine").kind == "memory"
    assert spill.find_disk(None, {"TMPDIR": "/dev/shm"}).path != "/dev/shm"
    monkeypatch.setenv("SCRATCH", str(tmp_path))
    assert spill.find_disk("$SCRATCH/a").path == f"{tmp_path}/a"
    assert not spill.find_disk("$NO_SUCH_VARIABLE/a").writable


@pytest.mark.parametrize(
    ("mount", "kind"),
    [
        ("x /tmp overlay rw,lowerdir=/image,upperdir=/run/up 0 0", "memory"),
        ("x /tmp overlay rw,lowerdir=/image,upperdir=/data/up 0 0", "local"),
        ("x /tmp virtiofs rw 0 0", "network"),
        ("x /tmp afs rw 0 0", "network"),
    ],
)
def test_what_counts_as_a_local_disk(mount, kind):
    filesystem = mounts.filesystem_of(Path("/tmp/a"), f"x / ext4 rw 0 0\nx /run tmpfs rw 0 0\n{mount}")
    assert spill.Disk("/tmp/a", filesystem).kind == kind
