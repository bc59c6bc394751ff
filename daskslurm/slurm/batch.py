"""Batch scripts: writing one, and handing it to sbatch."""

import os
import re
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from daskslurm.errors import DaskSlurmError
from daskslurm.slurm import commands, task

_SBATCH_DEADLINE = 120.0


@dataclass(frozen=True)
class Submitted:
    job: str
    remarks: str  # what the site's filters printed


def script(directives: Sequence[str], setup: Sequence[str], argv: Sequence[str]) -> str:
    lines = ["#!/bin/bash", *(f"#SBATCH {_quote(directive)}" for directive in directives)]
    # A failed set-up line must not leave a cluster running in the wrong environment.
    lines += ["set -e", *setup] if setup else []
    return "\n".join([*lines, "exec " + " ".join(map(_shell_word, argv)), ""])


def _quote(directive: str) -> str:
    """sbatch splits a directive at spaces and ends it at #, outside double quotes; a backslash escapes."""
    if re.fullmatch(r"[\w=:,./%+@\[\]-]+", directive):
        return directive
    return '"' + re.sub(r'(["\\])', r"\\\1", directive) + '"'


def _shell_word(word: str) -> str:
    """sbatch refuses a script that holds a DOS line break, even inside quotes."""
    return shlex.quote(word).replace("\r", "'$'\\r''")


def submit(content: str, directives: Sequence[str]) -> Submitted:
    """The directives go on the command line too, where they beat a site's SBATCH_* variables."""
    environ = task.without_job() if task.job_id() else dict(os.environ)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "daskslurm")  # Slurm names the job after the file
        path.write_text(content, errors="surrogateescape")
        done = commands.run(["sbatch", "--parsable", *directives, str(path)], _SBATCH_DEADLINE, environ)
    if not (match := re.search(r"^(\d+)(;\S+)?$", done.stdout, re.MULTILINE)):
        raise DaskSlurmError(f"sbatch gave no job id: {(done.stdout + done.stderr).strip()}")
    return Submitted(match[1], done.stderr.strip())
