"""Keep finished work on disk, so that running the same script again does only what is left.

Example:
    ```python
    from daskslurm import resume

    results = resume.map(simulate, seeds, rates, store="sweep")
    resume.to_zarr(anomaly, "anomaly.zarr")
    ```
"""

from daskslurm.resume.arrays import to_zarr
from daskslurm.resume.items import map
from daskslurm.resume.step import Unfinished

__all__ = ["Unfinished", "map", "to_zarr"]
