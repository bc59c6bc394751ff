"""The first node's check of what fork servers will import, for the whole job."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from daskslurm.imports import file, places
from daskslurm.imports.hook import Hook

_THREADS = 16  # they wait for the file server


def stale(cache: file.Cache, paths: Sequence[str]) -> set[str]:
    def among(share: Sequence[str]) -> list[str]:
        return [path for path in share if (entry := cache.entry(path)) and entry.signature != file.signature(path)]

    # In runs, since a client looks up one name of a directory at a time.
    size, ordered = len(paths) // _THREADS + 1, sorted(paths)
    with ThreadPoolExecutor(_THREADS) as pool:
        found = pool.map(among, (ordered[start : start + size] for start in range(0, len(ordered), size)))
        return {path for share in found for path in share}


def seals(hook: Hook) -> dict[str, str]:
    """Of the roots with nothing stale. Only those on a shared file system are the same for all nodes."""
    found = {root: hook.seal(root) for root in hook.roots if places.is_shared(root)}
    cache, roots = hook.cache, tuple(found)
    early = [path for path in cache.paths() if path.startswith(roots) and (entry := cache.entry(path)) and entry.early]
    changed = stale(cache, early)
    for path in changed:
        hook.note(path, early=True)
    return {root: seal for root, seal in found.items() if not any(path.startswith(root) for path in changed)}
