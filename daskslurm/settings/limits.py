"""Limit the size and the nesting of settings."""

from collections.abc import Mapping

from daskslurm import text

MOST_FILE_BYTES = 4 * 2**20  # also once its aliases are written out
MOST_VALUES = 100_000
DEEPEST = 50
TOO_DEEP = f"nest lists and mappings at most {DEEPEST} deep"
# Settings travel in variables, and Linux allows each 128 KiB.
MOST_OPTION_BYTES = 130_000


def check_yaml(content: bytes, loader: type) -> None:
    """Raise ValueError if a YAML file is too large or too deep.

    This reads only the parser's events, since loading the file would recurse and expand every alias.
    """
    import yaml

    values = size = 0
    anchors: dict[str, tuple[int, int, int]] = {}  # values, bytes and depth of what each names
    # Each open list or mapping has its anchor and the totals at its start, and the depth reached inside it.
    parents: list[tuple[str | None, int, int]] = []
    deepest = [0]
    for event in yaml.parse(content, loader):
        depth = len(parents)
        if isinstance(event, yaml.CollectionStartEvent):
            parents.append((event.anchor, values, size))
            depth += 1
            deepest.append(depth)
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, size_before = parents.pop()
            depth = deepest.pop()
            anchors[anchor or ""] = values - values_before, size - size_before, depth - len(parents)
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor or ""] = 1, len(event.value), 0
            values, size = values + 1, size + len(event.value)
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _, _ in parents):
                raise ValueError(f"the alias *{event.anchor} stands inside what it names")
            more_values, more_size, more_depth = anchors.get(event.anchor or "", (0, 0, 0))
            values, size, depth = values + more_values, size + more_size, depth + more_depth
        deepest[-1] = max(deepest[-1], depth)
        if depth > DEEPEST:
            raise ValueError(f"it is nested over {DEEPEST} deep")
        if values > MOST_VALUES or size > MOST_FILE_BYTES:
            raise ValueError(f"with its aliases it has over {MOST_VALUES:,} values or {text.size(MOST_FILE_BYTES)}")


def check_shape(value: object) -> None:
    """Raise ValueError if a value is too large or too deep, as one that contains itself is."""
    level = [value]
    seen = 0
    for _ in range(DEEPEST + 1):
        containers = [one for one in level if isinstance(one, Mapping | list | tuple)]
        seen += sum(map(len, containers))
        if seen > MOST_VALUES:
            raise ValueError(f"use at most {MOST_VALUES:,} values")
        level = [item for one in containers for item in (one.values() if isinstance(one, Mapping) else one)]
        if not level:
            return
    raise ValueError(TOO_DEEP)


def fits_a_variable(value: str) -> bool:
    return len(value.encode(errors="surrogateescape")) <= MOST_OPTION_BYTES
