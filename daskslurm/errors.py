"""Define the expected errors, and the exit statuses that they lead to."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum


class Status(IntEnum):
    OK = 0
    USAGE = 2
    UNAVAILABLE = 69
    DIED = 70
    FABRIC = 74
    NOT_READY = 75
    REQUEUE = 99
    TIME_LIMIT = 124
    NOT_EXECUTABLE = 126
    NOT_FOUND = 127
    INTERRUPTED = 130
    CANCELLED = 143


class DaskSlurmError(Exception):
    """An error that the user can fix. It has a `cause`, a `fix`, and the exit `status` that a command would give.

    Example:
        ```python
        try:
            client = daskslurm.connect("ocean")
        except daskslurm.DaskSlurmError as error:
            print(error.cause, error.fix)
        ```
    """

    def __init__(self, cause: str, fix: str = "", status: int = Status.UNAVAILABLE) -> None:
        super().__init__(cause, fix, int(status))
        self.cause = cause
        self.fix = fix
        self.status = int(status)

    def __str__(self) -> str:
        return f"{self.cause}; {self.fix}" if self.fix else self.cause


class UsageError(DaskSlurmError):
    """A flag or a setting is wrong, or the command cannot be run here."""

    def __init__(self, cause: str, fix: str = "", status: int = Status.USAGE) -> None:
        super().__init__(cause, fix, status)


class ArgumentError(UsageError, ValueError):
    """One or more settings are wrong. It is a ValueError too, which callers of other cluster managers catch."""


class Mistakes(list[UsageError]):
    """Gathers errors, so that one message can name all the settings that are wrong."""

    @contextmanager
    def gathering(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            self.append(error)

    def raise_if_any(self) -> None:
        if len(self) == 1:
            raise ArgumentError(self[0].cause, self[0].fix)
        if self:
            raise ArgumentError("\n".join([f"{len(self)} settings cannot be used:", *(f"  {one}" for one in self)]))
