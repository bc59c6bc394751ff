"""Find out whether this process is a shell in an allocation, or one of a step's tasks.

Variables leak into nested steps and into jobs submitted from a step, so the nearest Slurm ancestor decides.
Variables are the last resort, for containers that hide their ancestors.
"""

import os
import re
from collections.abc import Iterator, Mapping
from enum import Enum
from pathlib import Path

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Batch, extern and interactive steps have ids from here on.
_STEP_CGROUP = r"/(?:job_\d+|s\w{13})/step_(\w+)"  # From Slurm 26.05, a job goes by its SLUID.


class Place(Enum):
    OUTSIDE = "outside"
    SHELL = "shell"
    TERMINAL = "terminal"  # the first task of `srun --pty`, or a terminal that a lone task has opened, as Jupyter does
    OTHER_PTY_TASK = "other pty task"  # any task of `srun --pty` but the first
    TASK = "task"


def locate() -> Place:
    return classify(os.environ, _ancestor_step() or _cgroup_step(), _has_terminal(), _output_is_discarded())


def classify(environ: Mapping[str, str], step: str | None, terminal: bool, no_output: bool) -> Place:
    if "SLURM_JOB_ID" not in environ:
        return Place.OUTSIDE
    step = step or environ.get("SLURM_STEP_ID", "")
    if not step.isdigit() or int(step) >= _FIRST_SPECIAL_STEP or "SLURM_STEP_NODELIST" not in environ:
        return Place.SHELL
    if "SLURM_PTY_PORT" in environ:
        first = environ.get("SLURM_PROCID") == "0"
        if first and terminal:
            return Place.TERMINAL
        if not first and no_output:
            return Place.OTHER_PTY_TASK
    elif terminal and environ.get("SLURM_STEP_NUM_TASKS") == "1":
        return Place.TERMINAL
    return Place.TASK


def is_suspended_with_the_job() -> bool:
    """Return whether Slurm would suspend this process. It does not under salloc, even inside another job."""
    return "SLURMD_NODENAME" in os.environ and _ancestor_step() != "salloc"


def _ancestors() -> Iterator[str]:
    pid = os.getppid()
    while pid > 0:
        try:
            yield Path(f"/proc/{pid}/cmdline").read_text(errors="replace")
            pid = int(Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()[1])
        except OSError:
            return


def _ancestor_step() -> str | None:
    for command in _ancestors():
        if match := re.match(r"slurmstepd: \[\d+\.(\w+)", command):
            return match[1]
        if os.path.basename(command.partition("\0")[0]) == "salloc":
            return "salloc"
    return None


def _cgroup_step() -> str | None:
    try:
        match = re.search(_STEP_CGROUP, Path("/proc/self/cgroup").read_text())
    except OSError:
        return None
    return match[1] if match else None


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def _output_is_discarded() -> bool:
    return os.path.samestat(os.fstat(1), os.stat(os.devnull))
