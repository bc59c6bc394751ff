"""Turn a Slurm allocation into a Dask cluster. The names in `__all__` are the whole Python interface."""

from typing import TYPE_CHECKING

from daskslurm.errors import DaskSlurmError

if TYPE_CHECKING:
    from daskslurm.client import connect, ending
    from daskslurm.cluster import Cluster

__all__ = ["Cluster", "DaskSlurmError", "connect", "ending"]
__version__ = "0.2.0"

_MODULES = {"Cluster": "cluster", "connect": "client", "ending": "client"}


def __getattr__(name: str) -> object:
    # Every agent imports this package, and should not pay for what only notebooks use.
    if name not in _MODULES:
        raise AttributeError(f"module 'daskslurm' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"daskslurm.{_MODULES[name]}"), name)
