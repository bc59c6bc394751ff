"""Slurm may send a warning signal as soon as a job starts, so this module is imported before anything slow."""

import signal
from collections.abc import Callable

WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)
STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_early: list[int] = []


def hold_warnings() -> None:
    for number in WARNINGS:
        signal.signal(number, lambda caught, _: _early.append(caught))


def deliver_to(handler: Callable[[int], None]) -> None:
    import asyncio

    loop = asyncio.get_running_loop()
    for number in WARNINGS + STOPS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup stays in force.
            loop.add_signal_handler(number, handler, number)
    while _early:
        loop.call_soon(handler, _early.pop())
