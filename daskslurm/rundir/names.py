"""Store clusters' names. Each use of a name is a numbered file, and the highest number holds the name.

Making a link is atomic on every shared file system, where locks are not: of two who race for a number, one fails.
"""

import re
import time
from contextlib import suppress
from pathlib import Path

from daskslurm import text
from daskslurm.errors import DaskSlurmError
from daskslurm.rundir import paths, store
from daskslurm.rundir.paths import JobDirectory
from daskslurm.rundir.records import Claim
from daskslurm.settings import kinds

_NUMBERED = re.compile(r"(\d+)\.json")


def _root() -> Path:
    return paths.home() / "_names"


def is_name(word: str) -> bool:
    return bool(re.fullmatch(kinds.NAME_PATTERN, word))


def latest(name: str) -> tuple[int, Claim]:
    numbers = (int(match[1]) for match in map(_NUMBERED.fullmatch, store.listing(_root() / name)) if match)
    number = max(numbers, default=0)
    return number, store.load_record(_root() / name / f"{number}.json", Claim) or Claim()


def job_of(name: str) -> JobDirectory | None:
    claim = latest(name)[1] if is_name(name) else Claim()
    return JobDirectory.of(claim.cluster, claim.job) if claim.job else None


def take(name: str, number: int, claim: Claim) -> bool:
    """Store the claim under that number. Return False if another process has the number already."""
    try:
        paths.make_private(_root() / name)
        with suppress(FileExistsError):
            store.write_whole(_root() / name / f"{number}.json", store.encoded(claim), replace=False)
            return True
    except OSError as error:
        raise DaskSlurmError(f"cannot write in {text.path(_root())}: {error.strerror}", paths.HOME_FIX) from None
    return False


def update(name: str, number: int, claim: Claim) -> None:
    store.write_record(_root() / name / f"{number}.json", claim)


def prune() -> None:
    """Remove old uses whose job has no records any more."""
    for name in paths.few_to_prune(store.listing(_root())):
        for file in filter(_NUMBERED.fullmatch, store.listing(_root() / name)):
            path = _root() / name / file
            with suppress(OSError, DaskSlurmError):
                if time.time() - path.stat().st_mtime > paths.KEEP_DAYS * 86400:
                    claim = store.load_record(path, Claim)
                    if claim and not (claim.job and JobDirectory.of(claim.cluster, claim.job).path.exists()):
                        path.unlink()
                        path.parent.rmdir()
