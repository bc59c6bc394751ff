"""An Apptainer image that is a directory, with this environment's Python at a path that no host has."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import daskslurm

PYTHON = "/opt/env/bin/python"


def program():
    return shutil.which("apptainer", path=f"{os.environ.get('DASKSLURM_TEST_APPTAINER', '')}/bin") or shutil.which(
        "apptainer"
    )


def obstacle():
    return None if program() else "needs Apptainer, on PATH or under $DASKSLURM_TEST_APPTAINER"


def build(root, with_daskslurm=True, version=None):
    """Returns the command that starts its Python. The image borrows the host's /usr, without scontrol and srun."""
    for name in ("usr", "etc", "tmp", "var/tmp", "proc", "sys", "dev", "home"):
        (root / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64", "sbin"):
        (root / name).symlink_to(f"usr/{name}")
    for name in ("passwd", "group", "hosts", "resolv.conf", "localtime"):
        (root / "etc" / name).touch()
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", root / "opt/env"], check=True, timeout=60)
    packages = next(root.glob("opt/env/lib/*/site-packages"))
    if with_daskslurm:
        (packages / "outer.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    if version:
        (packages / f"daskslurm-{version}.dist-info").mkdir()
        (packages / f"daskslurm-{version}.dist-info/METADATA").write_text(f"Name: daskslurm\nVersion: {version}\n")
    binds = {"/usr", "/var/tmp", sys.prefix, str(Path(daskslurm.__file__).parents[1])}
    for path in binds:
        (root / path.lstrip("/")).mkdir(parents=True, exist_ok=True)
    options = f"--bind {','.join(sorted(binds))} --bind /dev/null:/usr/bin/scontrol --bind /dev/null:/usr/bin/srun"
    return f"{program()} --silent exec {options} {root} {PYTHON}"
