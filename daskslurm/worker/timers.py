"""Dask wakes each worker and nanny hundreds of times a second. These functions stop the timers that measure nothing."""

import time
from typing import Any

import dask
import distributed

_FOR_TASKS = ("profile", "tick", "ticks")


def config_for_loop_profiler() -> Any:
    """Return a context in which to make a worker. Its loop's profiler wakes each interval, but samples once a cycle."""
    return dask.config.set({"distributed.worker.profile.interval": dask.config.get("distributed.worker.profile.cycle")})


def drop_monitors(nanny: distributed.Nanny) -> None:
    """Drop the timers with which a nanny measures itself, since it reports those figures to nobody."""
    for name in ("monitor", "tick", "ticks"):
        nanny.periodic_callbacks.pop(name, None)


class TaskTimers:
    """Runs the task profiler and the measurement of the loop's delay only while the worker has tasks."""

    def __init__(self, worker: distributed.Worker) -> None:
        self._worker = worker
        self._timers = [timer for name, timer in worker.periodic_callbacks.items() if name in _FOR_TASKS]
        self._are_paused = False
        if profiler := worker.periodic_callbacks.get("profile"):  # It was made under `config_for_loop_profiler`.
            interval = dask.config.get("distributed.worker.profile.interval")
            profiler.callback_time = dask.utils.parse_timedelta(interval, default="ms") * 1000

    def pause(self) -> None:
        self._are_paused = True
        for timer in self._timers:
            timer.stop()

    def resume(self) -> None:
        if self._are_paused:
            self._are_paused = False
            self._worker._last_tick = self._worker._last_tick_cycle = time.time()
            for timer in self._timers:
                timer.stop()  # A timer that was started twice would run twice as often.
                timer.start()
