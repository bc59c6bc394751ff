"""Callers that never finish the handshake must not use up a listener's descriptors, or fill its log."""

import logging
import resource
import time
from collections.abc import Awaitable, Callable

from daskslurm.auth.handshake import AuthenticationError

logger = logging.getLogger("distributed.daskslurm")
_LOG_EVERY = 60.0


class PendingHandshakes:
    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit or resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
        self._waiting: dict[object, Callable[[], None]] = {}
        self._refused = 0
        self._next_log = 0.0

    async def run(self, exchange: Awaitable[None], drop: Callable[[], None], peer: str) -> bool:
        """Run a caller's handshake, and return whether it has succeeded. `drop` closes its connection."""
        if len(self._waiting) >= self._limit:
            # The owner finishes in one round trip, so whoever has waited longest is least likely to be them.
            self._waiting.pop(next(iter(self._waiting)))()
        ticket = object()
        self._waiting[ticket] = drop
        try:
            await exchange
        except (AuthenticationError, OSError, EOFError) as error:
            drop()
            self._log_refusal(peer, error)
            return False
        finally:
            self._waiting.pop(ticket, None)
        return True

    def _log_refusal(self, peer: str, error: Exception) -> None:
        self._refused += 1
        if time.monotonic() >= self._next_log:
            self._next_log = time.monotonic() + _LOG_EVERY
            why = error if isinstance(error, AuthenticationError) else "it did not finish the handshake"
            logger.warning("AuthenticationError a connection from %s: %s (%d so far)", peer, why, self._refused)
