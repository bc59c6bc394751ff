"""A command line shows which script it runs, and so where that finds its modules."""

import os
import re
from collections.abc import Sequence
from urllib.parse import quote, unquote

# A worker imports one of these as soon as it gets a task of it. They have been checked to be safe to share by fork.
COLLECTIONS = ("dask.array", "dask.bag", "dask.dataframe")


def script_of(command: Sequence[str], directory: str) -> str | None:
    scripts = [word for word in command if word.endswith(".py")]
    scripts += [word for word in command[:1] if "/" in word and "python" not in os.path.basename(word)]
    if command and "python" in os.path.basename(command[0]):
        scripts += [word for word in command[1:] if not re.fullmatch(r"-[bBdEIOPqsSuv]+", word)][:1]
    files = (os.path.realpath(os.path.join(directory, script)) for script in scripts)
    return next(filter(os.path.isfile, files), None)


def import_paths(command: Sequence[str], directory: str) -> tuple[str, ...]:
    return paths_of(script_of(command, directory), directory)


def paths_of(script: str | None, directory: str) -> tuple[str, ...]:
    """Return where a program finds its own modules: beside its script, and in the working directory."""
    return tuple(dict.fromkeys([os.path.dirname(script) if script else directory, directory]))


def client_name(command: Sequence[str], directory: str) -> str:
    """Return a name for the clients of `daskslurm run`. Dask puts it in their ids, where the scheduler reads it."""
    script = script_of(command, directory) or ""
    return f"run:{quote(os.fsencode(script))}:{quote(os.fsencode(directory))}:{os.urandom(4).hex()}"


def from_client_id(client: str) -> tuple[str | None, str] | None:
    """Return the script and the working directory that `client_name` has put there."""
    if not (match := re.match(r"\w+-run:([^:]*):([^:]+):", client)):
        return None
    return unquote(match[1], errors="surrogateescape") or None, unquote(match[2], errors="surrogateescape")
