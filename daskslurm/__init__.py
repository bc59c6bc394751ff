"""Turn a Slurm allocation into a Dask cluster. The names in `__all__` are the whole Python interface."""

from typing import TYPE_CHECKING

from daskslurm.errors import DaskSlurmError

if TYPE_CHECKING:
    from daskslurm import resume
    from daskslurm.client.cluster import Cluster
    from daskslurm.client.connect import connect
    from daskslurm.client.ending import ending
    from daskslurm.client.slurmcluster import SLURMCluster

__all__ = ["Cluster", "DaskSlurmError", "SLURMCluster", "connect", "ending", "resume"]
__version__ = "0.2.0"


def __getattr__(name: str) -> object:
    # Every agent imports this package, and should not pay for what only notebooks use.
    if name not in __all__:
        raise AttributeError(f"module 'daskslurm' has no attribute {name!r}")
    from importlib import import_module

    if name == "resume":
        return import_module("daskslurm.resume")
    return getattr(import_module(f"daskslurm.client.{name.lower()}"), name)
