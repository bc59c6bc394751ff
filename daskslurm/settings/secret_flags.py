"""Pass flags that may be secret from `submit` to `up` in variables, since any account can read a command line."""

import json
import os
from collections.abc import Mapping
from typing import Any

from daskslurm.errors import UsageError
from daskslurm.settings import kinds, limits
from daskslurm.settings.options import OPTIONS, flag

_VARIABLES = {
    name: f"DASKSLURM_FLAG_{name.upper()}" for name, option in OPTIONS.items() if option.kind in kinds.MAY_BE_SECRET
}


def as_variables(given: Mapping[str, Any]) -> dict[str, str]:
    variables = {}
    for name, variable in _VARIABLES.items():
        if given.get(name) is not None:
            variables[variable] = json.dumps(OPTIONS[name].kind.parse(given[name]), ensure_ascii=False)
            if not limits.fits_a_variable(variables[variable]):
                cause = f"the values of {flag(name)} are over {limits.MOST_OPTION_BYTES:,} bytes in all"
                raise UsageError(cause, "put them in a file, and pass --config")
    return variables


def take(given: Mapping[str, Any]) -> dict[str, Any]:
    """Add the flags to `given` and remove their variables, so that no child process or later job inherits them."""
    taken = {name: os.environ.pop(variable) for name, variable in _VARIABLES.items() if variable in os.environ}
    return {**given, **{name: (value, *given.get(name, ())) for name, value in taken.items()}}
