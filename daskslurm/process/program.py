"""What a command line shows of the script that it runs."""

import os
import re
from collections.abc import Sequence


def script_of(command: Sequence[str], directory: str) -> str | None:
    scripts = [word for word in command if word.endswith(".py")]
    scripts += [word for word in command[:1] if "/" in word and "python" not in os.path.basename(word)]
    if command and "python" in os.path.basename(command[0]):
        scripts += [word for word in command[1:] if not re.fullmatch(r"-[bBdEIOPqsSuv]+", word)][:1]
    files = (os.path.realpath(os.path.join(directory, script)) for script in scripts)
    return next(filter(os.path.isfile, files), None)


def import_paths(command: Sequence[str], directory: str) -> tuple[str, ...]:
    """Where the command finds its own modules: beside its script, and in the working directory."""
    file = script_of(command, directory)
    return tuple(dict.fromkeys([os.path.dirname(file) if file else directory, directory]))
