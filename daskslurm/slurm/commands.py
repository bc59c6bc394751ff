"""Run Slurm's commands, each with a timeout."""

import os
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from daskslurm.errors import DaskSlurmError

T = TypeVar("T")

TIMEOUT = 30.0
# A controller that restarts is away for a while, which does a running job no harm.
CONTROLLER_TIMEOUT = 300.0
_LEAST_TRIES = 4
_LONGEST_PAUSE = 15.0
# With these variables, users restyle or filter output that we parse, or send a query to other clusters.
_STYLING = ("SQUEUE_", "SCONTROL_", "SCANCEL_", "SINFO_", "SLURM_CLUSTERS")
_UNREACHABLE = (
    "Unable to contact slurm controller",
    "Socket timed out",
    "Zero Bytes were transmitted",
    "establish a configuration source",
)


class Rejected(DaskSlurmError):
    """The controller answered, and said no."""


class NoAnswer(DaskSlurmError):
    """The controller is away or busy. It may still carry out what it was asked."""


def is_unreachable_error(printed: str) -> bool:
    return any(symptom in printed for symptom in _UNREACHABLE)


def retried(question: Callable[[], T], timeout: float = 0, on_silence: Callable[[], None] = lambda: None) -> T:
    """Repeat a query with back-off, a few times and for `timeout` seconds. The query must be safe to repeat."""
    deadline = time.monotonic() + timeout
    tries = 0
    while True:
        try:
            return question()
        except NoAnswer:
            tries += 1
            if tries >= _LEAST_TRIES and time.monotonic() > deadline:
                raise
        if tries == 1:
            on_silence()
        time.sleep(min(2 ** (tries - 2), _LONGEST_PAUSE))


def ask(argv: Sequence[str]) -> str:
    return retried(lambda: run(argv)).stdout


def available(program: str) -> bool:
    return shutil.which(program) is not None


def require(program: str) -> None:
    if not available(program):
        raise DaskSlurmError(f"{program} is not on PATH", "run this where Slurm's commands are, such as a login node")


def run(
    argv: Sequence[str], timeout: float = TIMEOUT, environ: dict[str, str] | None = None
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
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"Slurm's controller did not answer {argv[0]} in {timeout:g} s", fix) from None
    except OSError as error:  # such as at the limit of processes, or with Slurm on a mount that has failed
        raise DaskSlurmError(f"cannot run {argv[0]}: {error.strerror}", "try again") from None
    if done.returncode == 0:
        return done
    if is_unreachable_error(done.stderr):
        raise NoAnswer(f"{argv[0]} cannot reach Slurm's controller", fix)
    raise Rejected(done.stderr.strip() or f"{argv[0]} exited with status {done.returncode}")
