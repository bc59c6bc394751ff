"""Expected errors, and the exit statuses that they end in."""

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
    """Something that the user can mend: what went wrong, what to do, and the exit status."""

    def __init__(self, cause: str, fix: str = "", status: int = Status.UNAVAILABLE) -> None:
        super().__init__(cause, fix, int(status))
        self.cause = cause
        self.fix = fix
        self.status = int(status)

    def __str__(self) -> str:
        return f"{self.cause}; {self.fix}" if self.fix else self.cause


class UsageError(DaskSlurmError):
    """A bad flag, setting or place to run."""

    def __init__(self, cause: str, fix: str = "", status: int = Status.USAGE) -> None:
        super().__init__(cause, fix, status)
