"""The first node checks the files that fork servers will import, for the whole job."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from daskslurm.imports import file, places
from daskslurm.imports.hook import Hook

_THREADS = 16  # They mostly wait for the file server.


def stale(cache: file.Cache, paths: Sequence[str]) -> set[str]:
    def among(share: Sequence[str]) -> list[str]:
        return [path for path in share if (entry := cache.entry(path)) and entry.signature != file.signature(path)]

    # Each thread gets neighbouring paths, since a client looks up one name of a directory at a time.
    size = len(paths) // _THREADS + 1
    ordered = sorted(paths)
    with ThreadPoolExecutor(_THREADS) as pool:
        found = pool.map(among, (ordered[start : start + size] for start in range(0, len(ordered), size)))
        return {path for share in found for path in share}


def fingerprints(hook: Hook) -> dict[str, str]:
    """Return the fingerprints of the roots that have no stale entry, and that all nodes share."""
    found = {root: hook.fingerprint(root) for root in hook.roots if places.is_shared(root)}
    cache = hook.cache
    roots = tuple(found)
    early = [path for path in cache.paths() if path.startswith(roots) and (entry := cache.entry(path)) and entry.early]
    changed = stale(cache, early)
    for path in changed:
        hook.note(path, early=True)
    return {
        root: fingerprint for root, fingerprint in found.items() if not any(path.startswith(root) for path in changed)
    }
