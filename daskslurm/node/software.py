"""Find Python packages and UCX on this node, without importing or loading any."""

import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import daskslurm
from daskslurm.node import sysfs

PACKAGES = (
    "dask",
    "distributed",
    "dask_cuda",
    "distributed_ucxx",
    "raft_dask",
    "rmm",
    "cupy",
    "numba",
    "bokeh",
    "netCDF4",
)
_OLDEST_UCX = (1, 19)
# The libucx package opens these names, and silently takes its own copy of any that is missing.
_UCX_LIBRARIES = ("libucp.so", "libuct.so", "libucs.so")


@dataclass(frozen=True)
class Ucx:
    libraries: str = ""  # empty for the wheel's
    version: str = ""
    modules: tuple[str, ...] = ()  # transports beyond TCP and shared memory
    problem: str = ""  # why the one that was asked for, or found, cannot be used

    @property
    def verbs(self) -> bool:
        return "ib" in self.modules


def _package_directory(name: str) -> Path | None:
    spec = find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def find_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "daskslurm": daskslurm.__version__}
    listings: dict[Path, list[str]] = {}
    for name in PACKAGES:
        if directory := _package_directory(name):
            if directory.parent not in listings:
                listings[directory.parent] = sysfs.names(directory.parent)
            versions[name] = _release(name, listings[directory.parent])
    return versions


def _release(name: str, neighbours: list[str]) -> str:
    pattern = re.compile(rf"{name}(?:_cu(?:da)?\d+x?)?-([^-]+)\.dist-info", re.IGNORECASE)
    return next((match[1] for match in map(pattern.fullmatch, neighbours) if match), "unknown")


def oldest_ucx(versions: dict[str, str]) -> tuple[int, int]:
    """Return the oldest version of UCX that the installed ucxx accepts."""
    return (1, 18) if versions.get("distributed_ucxx", "").startswith(("0.49.", "0.50.", "0.51.")) else _OLDEST_UCX


def find_ucx(prefix: str | None, oldest: tuple[int, int] = _OLDEST_UCX, cuda: bool = False) -> Ucx:
    """Choose a UCX. With `cuda`, the wheel's is preferred to one on PATH that cannot move GPU memory."""
    if prefix:
        return _inspect(Path(os.path.expandvars(prefix)), oldest)
    program = shutil.which("ucx_info")
    wheel = _package_directory("libucx")
    places = [Path(program).resolve().parent.parent] if program else []
    if not wheel:  # In a conda environment, ucxx is linked to the UCX beside it.
        places.append(Path(sys.prefix))
    found = [_inspect(place, oldest) for place in places]
    problem = found[0].problem if program else ""
    if usable := next((ucx for ucx in found if ucx.verbs and not ucx.problem), None):
        if not (cuda and wheel) or "cuda" in usable.modules:
            return usable
        problem = f"the UCX in {usable.libraries} is built without CUDA"
    if not wheel:
        return Ucx(problem=problem)
    return Ucx("", _release("libucx", sysfs.names(wheel.parent)), _modules(wheel / "lib"), problem)


def _modules(libraries: Path) -> tuple[str, ...]:
    matches = (re.match(r"libuct_(\w+)\.so", name) for name in sysfs.names(libraries / "ucx"))
    return tuple(sorted({match[1] for match in matches if match}))


def _inspect(prefix: Path, oldest: tuple[int, int]) -> Ucx:
    for folder in ("lib", "lib64", f"lib/{platform.machine()}-linux-gnu"):
        if any(name.startswith("libucp.so") for name in sysfs.names(prefix / folder)):
            break
    else:
        return Ucx(problem=f"there is no libucp.so under {prefix}/lib")
    libraries = prefix / folder
    if missing := [name for name in _UCX_LIBRARIES if not (libraries / name).exists()]:
        return Ucx(problem=f"{libraries} lacks the unversioned {missing[0]}, which UCX's development files add")
    version = _version(prefix)
    if version and tuple(map(int, version.split(".")[:2])) < oldest:
        return Ucx(problem=f"the UCX in {prefix} is {version}, and {oldest[0]}.{oldest[1]} or newer is needed")
    return Ucx(str(libraries), version, _modules(libraries))


def _version(prefix: Path) -> str:
    try:
        shown = subprocess.run([prefix / "bin/ucx_info", "-v"], capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
    match = re.search(r"version[:=] ?(\d+\.\d+\.\d+)", shown)
    return match[1] if match else ""
