"""Batch scripts: writing one, and handing it to sbatch."""

import os
import re
import shlex
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from daskslurm.errors import DaskSlurmError
from daskslurm.slurm import clusters, commands, job, queue, task

_SBATCH_DEADLINE = 120.0
_BACKLOG = 2.0  # for a controller that answers again to get through its earlier requests


@dataclass(frozen=True)
class Submitted:
    job: str  # such as 7, or 7;name
    remarks: str  # what the site's filters printed


def script(directives: Sequence[str], setup: Sequence[str], argv: Sequence[str]) -> str:
    lines = ["#!/bin/bash", *(f"#SBATCH {_quote(directive)}" for directive in directives)]
    # A failed set-up line must not leave a cluster running in the wrong environment.
    lines += ["set -e", *setup] if setup else []
    return "\n".join([*lines, "exec " + " ".join(map(shell_word, argv)), ""])


def _quote(directive: str) -> str:
    """sbatch splits a directive at spaces and ends it at #, outside double quotes; a backslash escapes."""
    if re.fullmatch(r"[\w=:,./%+@\[\]-]+", directive):
        return directive
    return '"' + re.sub(r'(["\\])', r"\\\1", directive) + '"'


def shell_word(word: str) -> str:
    """sbatch refuses a script that holds a DOS line break, even inside quotes."""
    return shlex.quote(word).replace("\r", "'$'\\r''")


def submit(content: str, directives: Sequence[str]) -> Submitted:
    """The directives go on the command line too, where they beat a site's SBATCH_* variables."""
    environ = task.without_job() if task.job_id() else dict(os.environ)
    environ |= {name: value for name, value in os.environ.items() if name == "SLURM_CLUSTERS"}
    asked_for = clusters.asked_for(directives, environ)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "daskslurm")  # Slurm names the job after the file
        path.write_text(content, errors="surrogateescape")
        try:
            done = commands.run(["sbatch", "--parsable", *directives, str(path)], _SBATCH_DEADLINE, environ)
        except commands.NoAnswer as error:
            return _recover(path, asked_for, error.cause)
        except KeyboardInterrupt:
            with suppress(DaskSlurmError):
                if accepted := queue.of_script(path, asked_for):
                    job.cancel(accepted)
            raise
    if not (match := re.search(r"^(\d+)(;\S+)?$", done.stdout, re.MULTILINE)):
        return _recover(path, asked_for, f"sbatch gave no job id: {(done.stdout + done.stderr).strip()}")
    return Submitted(match[0], done.stderr.strip())


def _recover(path: Path, asked_for: str, problem: str) -> Submitted:
    """Slurm may have taken the job all the same, so look for it, and never submit it again."""
    try:
        if not (accepted := queue.of_script(path, asked_for)):
            time.sleep(_BACKLOG)
            accepted = queue.of_script(path, asked_for)
    except commands.NoAnswer:
        fix = "once `scontrol ping` works, look in `squeue --me` before you submit again"
        raise commands.NoAnswer(f"{problem}, and the job may be in the queue all the same", fix) from None
    if not accepted:
        raise commands.NoAnswer(f"{problem}, and the queue has no such job", "submit it again")
    return Submitted(accepted, "")
