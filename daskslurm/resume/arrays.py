"""`resume.to_zarr`: a Zarr store that is written chunk by chunk under another name, and appears when it is whole."""

import os
import shutil
import uuid
from collections.abc import Hashable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any
from unittest import mock

from dask._task_spec import Task, TaskRef
from dask.highlevelgraph import HighLevelGraph
from distributed import Client

from daskslurm import text
from daskslurm.errors import DaskSlurmError, UsageError
from daskslurm.resume import step, store
from daskslurm.resume.identity import Describer, hashed
from daskslurm.resume.step import Step
from daskslurm.resume.store import Store
from daskslurm.rundir.store import write_whole

_KIND = "resume.to_zarr"
# This is a finished store's manifest. It lies in an array's directory, which Zarr never lists.
_MARK = ".daskslurm.json"
_LAYOUT = "its shapes, chunks, types or encoding"
_ENCODING_ATTRIBUTES = ("_FillValue", "missing_value", "scale_factor", "add_offset", "units", "calendar")
_REFUSED = ("compute", "region", "append_dim", "return_stored", "storage_options", "store", "url", "chunk_store")
_STATS_AT_ONCE = 16


@dataclass(frozen=True)
class _Write:
    """One of Dask's tasks that write a block, and the files that it makes under the store."""

    key: tuple[Any, ...]
    files: tuple[str, ...]


def to_zarr(
    data: Any,
    path: str | os.PathLike[str],
    *,
    allow_changes: bool = False,
    client: Client | None = None,
    **options: Any,
) -> None:
    """Write what the object's own `to_zarr` would. Only the chunks that no earlier run has written are computed.

    The path exists only once it is whole. Until then, the work is in `PATH.partial`.

    Args:
        data: A Dask array, or a DataArray or Dataset of xarray.
        path: A directory that the workers see too.
        allow_changes: Keep the written chunks although the graph, or what it uses, has changed.
        client: By default, this is the current client.
        **options: These go to the object's `to_zarr`, as `encoding` does.

    Example:
        ```python
        resume.to_zarr(anomaly, "anomaly.zarr")
        ```
    """
    _check(data, path, options)
    options.pop("mode", None)
    name, final = text.path(path), Path(path).expanduser().absolute()
    computation, unstable = _identify(data, options)
    mark = Path(_group(options), min(map(str, _variables(data))), _MARK)
    if _is_finished(final, mark, computation, allow_changes):
        step.say(f"{name}: all chunks are done")
        return
    step.warn_if_unstable(name, unstable)
    with Store.opened(final.with_name(f"{final.name}.partial"), _KIND) as partial:
        sizes = dict(partial.entries())
        if sizes and (manifest := partial.manifest):
            _check_layout(partial.path, manifest, computation)
        partial.claim(computation, bool(sizes), allow_changes)
        directory = partial.path / "data"
        graph, writes = _prepare(data, directory, options, keep=bool(sizes))
        files = [file for write in writes.values() for file in write.files]
        if len(set(files)) < len(files):
            cause = "several of Dask's chunks would write to one of Zarr's, and could overwrite each other"
            raise UsageError(cause, "rechunk the data to Zarr's chunks or shards, or to a multiple of them")
        done = _intact(directory, writes, sizes)
        run = Step(partial, name, "chunk", len(done), len(writes))
        step.say(str(run))
        if missing := {chunk: write for chunk, write in writes.items() if chunk not in done}:
            for file in (file for write in missing.values() if sizes for file in write.files):
                (directory / file).unlink(missing_ok=True)  # Zarr may read a chunk that was cut short as it writes it.
            with step.connected(client) as client, run.running():
                _compute(client, run, graph, missing, directory, sizes)
            run.raise_if_incomplete(lambda chunk: f"chunk {chunk[1:]} of {chunk[0] or 'the array'}")
        if lost := len(missing) - len(_intact(directory, missing, sizes)):
            cause = f"{text.count(lost, 'chunk')} that workers wrote did not reach {text.path(directory)} whole"
            raise DaskSlurmError(cause, "use a file system that this process and all workers share, and run it again")
        for draft in directory.rglob("*.partial"):  # Zarr leaves one where a worker is killed as it writes.
            if draft.is_file():
                draft.unlink()
        write_whole(directory / mark, (partial.path / store.MANIFEST).read_bytes(), durable=True)
        directory.rename(final)
        partial.remove()
    with suppress(OSError):  # NFS keeps the lock's file for as long as that is open.
        partial.path.rmdir()


def _check(data: Any, path: object, options: Mapping[str, Any]) -> None:
    package = type(data).__module__.partition(".")[0]
    if package not in ("dask", "xarray") or type(data).__name__ not in ("Array", "DataArray", "Dataset"):
        raise UsageError(
            f"resume.to_zarr cannot write a {type(data).__name__}", "pass a Dask array, DataArray or Dataset"
        )
    if not isinstance(path, str | os.PathLike) or "://" in str(path):
        raise UsageError("resume.to_zarr writes only to a directory", "pass its path, and copy it elsewhere afterwards")
    refused = [name for name in _REFUSED if name in options and not (name == "compute" and options[name])]
    if refused := refused + ["mode"] * (options.get("mode") not in (None, "w", "w-")):
        raise UsageError(
            f"resume.to_zarr writes a whole new store, so it takes no {', '.join(refused)}", "leave that out"
        )
    if int(version("zarr").partition(".")[0]) < 3:
        raise UsageError("resume.to_zarr needs zarr 3", "upgrade it; zarr_format=2 still writes the older format")
    if not _variables(data):
        raise UsageError("the Dataset has no variables", "write it with its own to_zarr")


def _variables(data: Any) -> dict[Hashable, Any]:
    """Return the arrays by their names in the store. A Dask array has no name there."""
    if type(data).__name__ == "DataArray":
        is_named = data.name is not None and data.name not in (*data.coords, *data.dims)
        return {**data.coords.variables, data.name if is_named else "__xarray_dataarray_variable__": data.variable}
    return dict(data.variables) if type(data).__name__ == "Dataset" else {"": data}


def _identify(data: Any, options: Mapping[str, Any]) -> tuple[dict[str, str], set[str]]:
    """Return the computation's parts, and what in it will differ next time. Attributes may change, as a date does."""
    describer, parts, layout = Describer(), {}, {}
    for name, variable in _variables(data).items():
        values = variable.data if name != "" else variable
        parts[f"the graph of {name or 'the array'}"] = hashed(describer.describe(values))
        layout[name] = [variable.shape, variable.chunks, str(variable.dtype)]
        if name != "":
            attributes = {key: variable.attrs.get(key) for key in _ENCODING_ATTRIBUTES}
            layout[name] += [variable.dims, variable.encoding, attributes]
    parts[_LAYOUT] = hashed(describer.describe((layout, {**options, "compute": None})))
    return parts | describer.module_parts(), describer.unstable


def _check_layout(path: Path, manifest: Mapping[str, Any], computation: Mapping[str, str]) -> None:
    if _LAYOUT in store.changes(manifest, computation):
        cause = f"{text.path(path)} holds another computation, which differs in {_LAYOUT}"
        raise DaskSlurmError(cause, "use another store, since even allow_changes=True cannot combine them")


def _is_finished(final: Path, mark: Path, computation: Mapping[str, str], allow_changes: bool) -> bool:
    if not os.path.lexists(final):
        return False
    if not (manifest := store.read_manifest(final / mark)):
        cause = f"{text.path(final)} exists, and resume.to_zarr has not written these variables there"
        raise UsageError(cause, "use another store; nothing was changed")
    _check_layout(final, manifest, computation)
    if (changed := store.changes(manifest, computation)) and not allow_changes:
        raise store.changed_error(final, changed)
    return True


def _prepare(data: Any, directory: Path, options: Mapping[str, Any], keep: bool) -> tuple[Any, dict[Any, _Write]]:
    """Have the object's `to_zarr` write its metadata and make its tasks. It needs an empty place to do that."""
    kept = directory.with_name("earlier")
    if directory.exists():  # If both exist, a run was killed here, and this one has only metadata.
        shutil.rmtree(directory) if kept.exists() or not keep else directory.rename(kept)
    stores = _store_calls(data, directory, options)
    if kept.exists():
        for file in [one for one in directory.rglob("*") if one.is_file()]:
            os.renames(file, kept / file.relative_to(directory))
        shutil.rmtree(directory, ignore_errors=True)
        kept.rename(directory)
    graph = HighLevelGraph.merge(*(tasks.dask for tasks, _ in stores))
    return graph, dict(pair for tasks, array in stores for pair in _writes_of(tasks, array))


def _store_calls(data: Any, directory: Path, options: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """Return pairs of a Dask array whose tasks write blocks, and the Zarr array to which they write."""
    import dask.array
    import zarr

    if isinstance(data, dask.array.Array):
        tasks = data.to_zarr(str(directory), **{**options, "compute": False})
        return [(tasks, zarr.open_array(directory, path=_group(options), mode="r"))]
    calls: list[tuple[Any, Any]] = []

    def record(sources: Any, targets: Any, regions: Any, lock: Any, **_: Any) -> None:
        for source, target, region in zip(sources, targets, regions, strict=True):
            calls.append((source.store(target, regions=region, lock=lock, compute=False), target))

    # xarray returns only one fused graph, in which the chunks cannot be told apart.
    with mock.patch.object(dask.array, "store", record):
        data.to_zarr(str(directory), **{**options, "compute": False})
    return calls


def _writes_of(tasks: Any, array: Any) -> Iterator[tuple[Any, _Write]]:
    """Yield each block's position, after the name of its array, and its task."""
    from dask.array.core import slices_from_chunks

    shape = array.shards or array.chunks
    for position, slices in zip(product(*map(range, tasks.numblocks)), slices_from_chunks(tasks.chunks), strict=True):
        ranges = [range(part.start // size, -(-part.stop // size)) for part, size in zip(slices, shape, strict=True)]
        files = (os.path.join(array.path, array.metadata.encode_chunk_key(index)) for index in product(*ranges))
        yield (array.path, *position), _Write((tasks.name, *position), tuple(files))


def _group(options: Mapping[str, Any]) -> str:
    return str(options.get("group") or options.get("component") or options.get("name") or "").strip("/")


def _sizes(directory: str | Path, files: tuple[str, ...], *_: object) -> list[int | None]:
    """Return the size of each file. Zarr writes none for a chunk that holds only the fill value."""
    sizes: list[int | None] = [None] * len(files)
    for index, file in enumerate(files):
        with suppress(FileNotFoundError):
            sizes[index] = os.stat(os.path.join(directory, file)).st_size
    return sizes


def _intact(directory: Path, writes: Mapping[Any, _Write], sizes: Mapping[Any, Any]) -> set[Any]:
    """Return the logged chunks whose files are as their worker saw them. A node that dies loses its latest writes."""
    chunks = [chunk for chunk in writes if chunk in sizes]
    with ThreadPoolExecutor(_STATS_AT_ONCE) as pool:
        found = pool.map(lambda chunk: _sizes(directory, writes[chunk].files), chunks)
        return {chunk for chunk, now in zip(chunks, found, strict=True) if now == sizes[chunk]}


def _compute(
    client: Client, run: Step, graph: Any, writes: Mapping[Any, _Write], directory: Path, sizes: dict[Any, Any]
) -> None:
    from dask.array import optimize

    if run.is_stopping:
        return
    name = f"to_zarr-{uuid.uuid4().hex}"
    keys: dict[Any, Any] = {chunk: (name, index) for index, chunk in enumerate(writes)}
    last = {
        keys[chunk]: Task(keys[chunk], _sizes, str(directory), one.files, TaskRef(one.key))
        for chunk, one in writes.items()
    }
    before = {one.key[0] for one in writes.values()}
    whole = HighLevelGraph({**graph.layers, name: last}, {**graph.dependencies, name: before})
    run.graph = tasks = optimize(whole, list(keys.values()))
    run.watch(dict(zip(keys, client.get(tasks, list(keys.values()), sync=False), strict=True)))

    def to_entry(chunk: Any, result: list[int | None]) -> Any:
        sizes[chunk] = result
        return chunk, result

    while run.pending:
        run.collect(client, to_entry)
