"""Keeps callers who never prove themselves from using up a listener's files, or filling its log."""

import logging
import resource
import time
from collections.abc import Awaitable, Callable

from daskslurm.auth.handshake import Refused

logger = logging.getLogger("distributed.daskslurm")
_LOG_EVERY = 60.0


class Gate:
    def __init__(self, room: int | None = None) -> None:
        self._room = room or resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
        self._waiting: dict[object, Callable[[], None]] = {}
        self._refused = 0
        self._next_log = 0.0

    async def admit(self, exchange: Awaitable[None], drop: Callable[[], None], peer: str) -> bool:
        if len(self._waiting) >= self._room:
            # The owner finishes in one round trip, so whoever has waited longest is least likely to be them.
            self._waiting.pop(next(iter(self._waiting)))()
        ticket = object()
        self._waiting[ticket] = drop
        try:
            await exchange
        except (Refused, OSError, EOFError) as error:
            drop()
            self._note(peer, error)
            return False
        finally:
            self._waiting.pop(ticket, None)
        return True

    def _note(self, peer: str, error: Exception) -> None:
        self._refused += 1
        if time.monotonic() >= self._next_log:
            self._next_log = time.monotonic() + _LOG_EVERY
            why = error if isinstance(error, Refused) else "it did not finish the handshake"
            logger.warning("Refused a connection from %s: %s (%d so far)", peer, why, self._refused)
