"""Dask's constructors pass a misspelt keyword on until the error names nothing useful, so we check first."""

import inspect
from collections.abc import Iterable

from daskslurm import text
from daskslurm.errors import UsageError


def check(flag: str, keywords: Iterable[str], *classes: type) -> None:
    known = {
        name
        for given in classes
        for ancestor in given.__mro__
        for name in inspect.signature(ancestor.__init__).parameters  # type: ignore[misc]
    }
    for keyword in keywords:
        if keyword not in known:
            fix = f"the nearest is {text.nearest(keyword, known)!r}"
            raise UsageError(f"Dask has no keyword {keyword!r}, which {flag} names", fix)
