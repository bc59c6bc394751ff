"""Split options of sbatch and srun, as people write them in an #SBATCH line."""

import io
import re
import shlex
from collections.abc import Iterable

# A value that is not in quotes may hold spaces and apostrophes. It ends at the next option or at a comment.
_UNQUOTED = re.compile(r"(--[\w-]+=(?!['\"]).*?)(\s+(?:#|--?[a-zA-Z]).*)?")


def words(line: str) -> list[str]:
    line = line.strip()
    if re.match(r"--comment=(?!['\"])", line) or not line.startswith(("-", "#SBATCH")):
        return [line]
    return joined(_split(line.removeprefix("#SBATCH")))


def _split(line: str) -> list[str]:
    line = line.strip()
    if match := _UNQUOTED.fullmatch(line):
        return [match[1], *_split(match[2] or "")]
    stream = io.StringIO(line)
    lexer = shlex.shlex(stream, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    found = []
    try:
        while not line[stream.tell() :].lstrip().startswith("#") and (word := lexer.get_token()) is not None:
            found.append(word)
    except ValueError:
        raise ValueError("close its quotes") from None
    return found


def joined(arguments: Iterable[str]) -> list[str]:
    """Join each option with its value, so that ["--comment", "a", "-p", "b"] becomes ["--comment=a", "-pb"]."""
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
