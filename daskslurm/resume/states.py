"""What stands for an instance when it is described. That is what its pickle holds, unless that varies between runs."""

import os
import sys
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle
from distributed import Future

from daskslurm import text
from daskslurm.errors import UsageError

_SEED_BITS = 96  # NumPy draws a seed of 128 bits when it is given none.


def state_of(value: Any) -> object:
    name, package = type(value).__name__, type(value).__module__.partition(".")[0]
    if name.endswith("Lock") and package in ("dask", "distributed", "xarray", "_thread"):
        return None
    if any(value is one for one in _state_of_the_process()):
        return None
    if isinstance(value, Future):
        return value.key
    if package == "numba" and hasattr(value, "py_func"):  # Its pickle has a random id.
        return value.py_func, value.targetoptions
    if name == "CachingFileManager":  # So has that of xarray's open file.
        opener, arguments, *rest = value.__getstate__()
        files = [one for one in arguments if isinstance(one, str | os.PathLike) and os.path.exists(one)]
        return opener, arguments, rest[:2], [os.path.getmtime(one) for one in files]
    if (package, name) == ("zarr", "Array") and (
        root := getattr(value.store, "root", getattr(value.store, "path", ""))
    ):
        metadata = [Path(root, value.path, one) for one in ("zarr.json", ".zarray")]
        return str(root), value.path, value.shape, [one.stat().st_mtime for one in metadata if one.exists()]
    if package == "xarray" and name in ("Dataset", "DataArray"):
        variables = value.variables if name == "Dataset" else {**value.coords.variables, (value.name,): value.variable}
        return value.attrs, {key: (one.dims, one.data, one.attrs) for key, one in variables.items()}
    if (package, name) == ("numpy", "ndarray"):
        return value.dtype, value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()
    if package == "pandas" and name == "DataFrame":
        return value.columns, value.attrs, [column for _, column in value.items()], value.index
    if package == "pandas" and name == "Series":
        return value.name, value.attrs, value.index, value.dtype, value.to_numpy()
    return _pickled_state(value)


def _state_of_the_process() -> list[object]:
    """Return the environment and the global random generators. Each process has its own, and no result rests on it."""
    generators = (("random", "_inst"), ("numpy.random.mtrand", "_rand"))
    return [os.environ, *(getattr(sys.modules.get(module), name, os.environ) for module, name in generators)]


def _pickled_state(value: Any) -> object:
    kind = type(value)
    try:
        reduced = cloudpickle.Pickler.dispatch_table.get(kind, lambda one: one.__reduce_ex__(4))(value)
    except Exception as error:  # Any object may refuse in its own way.
        if hasattr(value, "__objclass__"):  # It is a descriptor of a class.
            return value.__name__
        cause = f"a {kind.__name__} cannot be sent to workers ({text.exception(error)})"
        raise UsageError(cause, "make it inside the function, or pass a list of its values") from None
    if isinstance(reduced, str):  # It is a module's attribute, such as a function with a cache.
        return reduced, sys.modules.get(getattr(value, "__module__", "")), getattr(value, "__wrapped__", None)
    parts = [list(part) if isinstance(part, Iterator) else part for part in reduced]
    if len(parts) > 2 and isinstance(parts[2], dict):  # A cached property is there only once it has been read.
        cached = {name for name in parts[2] if isinstance(getattr(kind, str(name), None), cached_property)}
        parts[2] = {name: one for name, one in parts[2].items() if name not in cached}
    return parts


def has_drawn_seed(value: Any) -> bool:
    """Return whether this is a seed that NumPy drew, or the function of `dask.array.random` that uses one."""
    if isinstance(value, FunctionType) and value.__name__ == "_apply_random":
        states = getattr(sys.modules.get("dask.array.random"), "_cached_states", {}).values()
        return any(has_drawn_seed(one._numpy_state._bit_generator.seed_seq) for one in states)
    entropy = value.entropy if type(value).__name__ == "SeedSequence" else None
    return isinstance(entropy, int) and entropy.bit_length() > _SEED_BITS
