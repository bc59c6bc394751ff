"""Options of sbatch and srun, as people write them in an #SBATCH line."""

import re
import shlex
from collections.abc import Iterable

# Unless it is in quotes, all that follows the equals sign is the value.
_FREE_TEXT = re.compile(r"--(comment|job-name|output|error|input|chdir|wckey|extra|export)=(?!['\"])")


def words(line: str) -> list[str]:
    line = line.strip().removeprefix("#SBATCH").lstrip()
    if _FREE_TEXT.match(line) or not line.startswith("-"):
        return [line]
    try:
        found = shlex.split(line)
    except ValueError:
        raise ValueError("close its quotes") from None
    comment = re.search(r"\s#", line) and next((word for word in found if word.startswith("#")), None)
    return joined(found[: found.index(comment)] if comment else found)


def joined(arguments: Iterable[str]) -> list[str]:
    """["--comment", "a", "-p", "b"] -> ["--comment=a", "-pb"]"""
    options: list[str] = []
    for word in arguments:
        last = options[-1] if options and not word.startswith("-") else ""
        if re.fullmatch(r"--[\w-]+", last):
            options[-1] += f"={word}"
        elif re.fullmatch(r"-\w", last):
            options[-1] += word
        else:
            options.append(word)
    return options
