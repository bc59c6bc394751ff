"""A process fails with a cause and a fix if it cannot import a module that it needs."""

import importlib
import traceback
from types import ModuleType

from daskslurm.errors import DaskSlurmError


def require(name: str, fix: str = "repair the Python environment on this node") -> ModuleType:
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        raise DaskSlurmError(f"cannot import {name}: {type(error).__name__}: {error}", fix) from None
