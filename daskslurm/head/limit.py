"""A job's time limit, by the head's clock."""

import math
from dataclasses import dataclass


@dataclass
class TimeLimit:
    length: float = 0
    ends_at: float = math.inf
    ask_at: float | None = 0  # when a head next asks Slurm about its own job; None while it waits for the answer

    def update(self, length: float, seconds_left: float | None, now: float) -> None:
        self.length = length
        self.ends_at = math.inf if seconds_left is None else now + seconds_left

    def seconds_left(self, now: float) -> float | None:
        return None if self.ends_at == math.inf else max(0, self.ends_at - now)

    def warning_time(self, grace: float) -> float:
        return self.ends_at - min(grace, self.length / 2)
