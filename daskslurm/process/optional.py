"""An error in optional work, such as gathering figures, must not end the cluster."""

import traceback
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from daskslurm import text

_reported: set[str] = set()


@contextmanager
def optional(what: str, warn: Callable[[str], None]) -> Iterator[None]:
    """Go on after any error in the block. The first for each `what` gets a traceback and a warning."""
    try:
        yield
    except Exception as error:
        if what not in _reported:
            _reported.add(what)
            traceback.print_exc()
            warn(f"{what} failed ({text.exception(error)}), and the cluster goes on; please report this bug")


async def optionally(what: str, warn: Callable[[str], None], work: Coroutine[Any, Any, Any]) -> None:
    with optional(what, warn):
        await work
