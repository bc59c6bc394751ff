"""Digests of what a graph's keys compute. They do not depend on the keys' names, which Dask may draw at random."""

import graphlib
import hashlib
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from dask._task_spec import Alias, DataNode, Task, TaskRef, convert_legacy_graph
from dask.typing import Key
from distributed import Future

Describe = Callable[[Any], str]


def has_random_name(key: Key) -> bool:
    return bool(re.search(r"[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-", str(key)))


def digests(
    graph: Mapping[Key, Any], keys: Sequence[Key], describe: Describe, known: Mapping[Key, str] = {}
) -> list[str]:
    """Return a digest for each key. `known` has those of the keys that the graph refers to and lacks."""
    futures = {key: describe(one) for key, one in graph.items() if isinstance(one, Future)}
    nodes = convert_legacy_graph({key: one for key, one in graph.items() if key not in futures}, {*graph, *known})
    found = {**known, **futures}
    needed: dict[Key, list[Key]] = {}
    pending = list(keys)
    while pending:
        if (key := pending.pop()) not in needed and key in nodes:
            needed[key] = [one for one in nodes[key].dependencies if one in nodes]
            pending += needed[key]
    for key in graphlib.TopologicalSorter(needed).static_order():
        found[key] = _digest(nodes[key], found, describe)
    return [found.get(key) or describe(key) for key in keys]


def _digest(node: Any, found: Mapping[Key, str], describe: Describe) -> str:
    if isinstance(node, Alias | TaskRef):
        key = node.target if isinstance(node, Alias) else node.key
        return found.get(key) or describe(node if isinstance(node, Future) else key)
    if isinstance(node, DataNode):
        return describe(node.value)
    if not isinstance(node, Task):
        return describe(node)
    arguments = node.args
    if getattr(node.func, "__name__", "") == "_execute_subgraph":  # Dask has fused several tasks into this one.
        inner, output, inputs, *values = (one.value if isinstance(one, DataNode) else one for one in arguments)
        known = {key: _digest(value, found, describe) for key, value in zip(inputs, values, strict=True)}
        return digests(inner, [output], describe, known)[0]
    if node.func is dict and len(arguments) == 1 and isinstance(arguments[0], Task):
        # xarray's map_blocks lists the pairs in the order of a set.
        pairs = sorted(_digest(pair, found, describe) for pair in arguments[0].args)
        return describe(("dict", describe(arguments[0].func), *pairs))
    parts = [describe(node.func), *(_digest(one, found, describe) for one in arguments)]
    parts += [f"{name}={_digest(one, found, describe)}" for name, one in sorted(node.kwargs.items())]
    return hashlib.blake2b(" ".join(parts).encode(errors="backslashreplace"), digest_size=16).hexdigest()


def not_begun(graph: Mapping[Key, Any], keys: Iterable[Key], started: Collection[Key]) -> set[Key]:
    """Return the keys for which no task of their own has started. Inputs and shared tasks are not their own."""
    dependencies = {key: node.dependencies for key, node in graph.items() if isinstance(node, Task | Alias)}
    uses = Counter(chain.from_iterable(dependencies.values()))

    def is_own(key: Key) -> bool:
        while uses[key] == 1 and isinstance(node := graph.get(key), Alias):  # An alias of an input is no work.
            key = node.target
        return uses[key] == 1 and key in dependencies

    def has_begun(key: Key) -> bool:
        own = [key]
        while own:
            if (key := own.pop()) in started:
                return True
            own += filter(is_own, dependencies.get(key, ()))
        return False

    return {key for key in keys if not has_begun(key)}
