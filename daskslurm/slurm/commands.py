"""Slurm's commands, each under a deadline."""

import os
import shutil
import subprocess
from collections.abc import Sequence

from daskslurm.errors import DaskSlurmError

DEADLINE = 30.0
# A controller that restarts is away for a while, and the job is none the worse.
PATIENCE = 300.0
# Variables by which users restyle or filter output that we parse.
_STYLING = ("SQUEUE_", "SCONTROL_", "SCANCEL_")
_UNREACHABLE = (
    "Unable to contact slurm controller",
    "Socket timed out",
    "Zero Bytes were transmitted",
    "establish a configuration source",
)


class Rejected(DaskSlurmError):
    """The controller answered, and said no."""


def available(program: str) -> bool:
    return shutil.which(program) is not None


def require(program: str) -> None:
    if not available(program):
        raise DaskSlurmError(f"{program} is not on PATH", "run this where Slurm's commands are, such as a login node")


def run(
    argv: Sequence[str], deadline: float = DEADLINE, environ: dict[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    require(argv[0])
    if environ is None:
        environ = {name: value for name, value in os.environ.items() if not name.startswith(_STYLING)}
        environ["SLURM_TIME_FORMAT"] = "%s"
    fix = "check `scontrol ping`, and try again"
    try:
        done = subprocess.run(
            argv,
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=deadline,
        )
    except subprocess.TimeoutExpired:
        raise DaskSlurmError(f"Slurm's controller did not answer {argv[0]} in {deadline:g} s", fix) from None
    except OSError as error:  # such as at the limit of processes, or with Slurm on a mount that has failed
        raise DaskSlurmError(f"cannot run {argv[0]}: {error.strerror}", "try again") from None
    if done.returncode == 0:
        return done
    if any(symptom in done.stderr for symptom in _UNREACHABLE):
        raise DaskSlurmError(f"{argv[0]} cannot reach Slurm's controller", fix)
    raise Rejected(done.stderr.strip() or f"{argv[0]} exited with status {done.returncode}")
