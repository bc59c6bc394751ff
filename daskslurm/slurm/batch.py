"""Write a batch script, and submit it with sbatch."""

import os
import re
import shlex
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from daskslurm.errors import DaskSlurmError
from daskslurm.slurm import clusters, commands, job, queue, task

_SBATCH_TIMEOUT = 120.0
_BACKLOG_PAUSE = 2.0  # for a controller that answers again to get through its earlier requests
# `set -e` would also stop at any test inside a sourced file, and say nothing. Such a file's status is that of its last
# command, which in an rc file is often a test that may well be false.
_CHECK_SETUP = r"""daskslurm_failed() {
    local line; (( ${#BASH_SOURCE[@]} > 2 )) && return; line=$(sed -n "$2p" "$0")
    if [[ $3 =~ ^(source|\.)\  && -f $4 && -r $4 ]]; then
        echo "daskslurm: note: going on after status $1 from this setup line: $line" >&2
    else
        echo "daskslurm: this setup line failed with status $1: $line" >&2; trap - EXIT; exit "$1"
    fi
}
trap 'daskslurm_failed $? $LINENO "$BASH_COMMAND" "$_"' ERR
trap 'echo "daskslurm: the job ended in its setup lines, at: $BASH_COMMAND" >&2' EXIT"""


@dataclass(frozen=True)
class Submitted:
    job: str  # such as 7, or 7;name
    remarks: str  # what the site's filters printed


def script(directives: Sequence[str], lines: Sequence[str], words: Sequence[str], shebang: str = "#!/bin/bash") -> str:
    """Return a script that ends in the command of these words, which are already quoted."""
    header = [shebang, *(f"#SBATCH {_quote(directive)}" for directive in directives)]
    return "\n".join([*header, *lines, " ".join(words), ""])


def checked(setup: Sequence[str]) -> list[str]:
    """Return the user's lines, so wrapped that a failed one ends the job and is named in its log."""
    return [_CHECK_SETUP, *setup, "trap - ERR"] if setup else []


def _quote(directive: str) -> str:
    """Quote a directive. Outside double quotes, sbatch splits it at spaces and ends it at #."""
    if re.fullmatch(r"[\w=:,./%+@\[\]-]+", directive):
        return directive
    return '"' + re.sub(r'(["\\])', r"\\\1", directive) + '"'


def shell_word(word: str) -> str:
    """Quote a word for bash, escaping carriage returns, since sbatch refuses them even inside quotes."""
    return shlex.quote(word).replace("\r", "'$'\\r''")


def with_variables(word: str) -> str:
    """Quote a word, but let the shell fill in its $NAME, ${NAME} and ${NAME:-default}."""
    parts = re.split(r"(\$\w+|\$\{\w+(?::?-[\w./$-]*)?\})", word)
    return "".join(f'"{part}"' if index % 2 else shell_word(part) for index, part in enumerate(parts) if part)


def submit(content: str, directives: Sequence[str], inherited: Mapping[str, str] = os.environ) -> Submitted:
    """Submit a script. The directives also go on the command line, where they override a site's SBATCH_* variables."""
    environ = task.without_job(inherited) if task.job_id() else dict(inherited)
    environ |= {name: value for name, value in inherited.items() if name == "SLURM_CLUSTERS"}
    asked_for = clusters.asked_for(directives, environ)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "daskslurm")  # Slurm names the job after the file.
        path.write_text(content, errors="surrogateescape")
        try:
            done = commands.run(["sbatch", "--parsable", *directives, str(path)], _SBATCH_TIMEOUT, environ)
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
    """Look for a job that Slurm may have accepted without answering. It is never submitted again."""
    try:
        if not (accepted := queue.of_script(path, asked_for)):
            time.sleep(_BACKLOG_PAUSE)
            accepted = queue.of_script(path, asked_for)
    except commands.NoAnswer:
        fix = "once `scontrol ping` works, look in `squeue --me` before you submit again"
        raise commands.NoAnswer(f"{problem}, and the job may be in the queue all the same", fix) from None
    if not accepted:
        raise commands.NoAnswer(f"{problem}, and the queue has no such job", "submit it again")
    return Submitted(accepted, "")
