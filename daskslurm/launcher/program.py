"""The command line that starts an agent."""

import os
import shlex
import sys

from daskslurm.protocol import message
from daskslurm.rundir import paths
from daskslurm.rundir.paths import RunDirectory
from daskslurm.settings.options import Settings


def agent(run: RunDirectory, settings: Settings) -> list[str]:
    argv = [*_python(settings), "-P", "-m", "daskslurm.agent", str(run.path), str(settings.start_timeout)]
    if settings.outside_slurm:
        argv.append("local")
    if os.path.samestat(os.fstat(1), os.fstat(2)):
        argv.append("merged")
    if settings.caches_imports:
        argv.append(f"imports={paths.import_cache()}")
    if settings.python:
        argv.append(f"release={message.release()}")
    return argv


def _python(settings: Settings) -> list[str]:
    """Return the words of --python. No shell runs it, but it may be written for one."""
    if not settings.python or settings.scheduler == "here":  # With `here`, it is meant for the jobs.
        return [sys.executable]
    # env takes NAME=VALUE ahead of the program, and says so if there is no such program.
    return ["/usr/bin/env", *(os.path.expanduser(os.path.expandvars(word)) for word in shlex.split(settings.python))]
