"""Lay `doctor`'s report out for people."""

from collections.abc import Iterator, Sequence
from typing import Any

from daskslurm import text
from daskslurm.doctor.diagnosis import TRAITS
from daskslurm.node.facts import NodeFacts

_COLUMNS_IN_A_TABLE = 2


def node_tables(nodes: Sequence[NodeFacts]) -> Iterator[tuple[list[str], list[tuple[str, ...]]]]:
    """Yield the headers and the rows of each table. Equal nodes share a column."""
    labels = [trait.label for trait in TRAITS]
    columns = text.fold({node.name: tuple(", ".join(trait.of(node)) for trait in TRAITS) for node in nodes})
    for first in range(0, len(columns), _COLUMNS_IN_A_TABLE):
        shown = dict(columns[first : first + _COLUMNS_IN_A_TABLE])
        yield ["", *shown], list(zip(labels, *shown.values(), strict=True))


def lines(report: dict[str, Any], measured: bool) -> Iterator[str]:
    """Yield the lines that follow the tables."""
    for mode, result in report["modes"].items():
        yield f"{mode:<7} {'' if result['works'] else 'refused: '}{result['detail']}"
        if result["fix"]:
            yield f"        fix: {result['fix']}"
    yield from dict.fromkeys(f"warning: {line}" for result in report["modes"].values() for line in result["warnings"])
    yield from (f"odd: {line}" for line in report["odd"])
    if measured:
        remark = "" if report["links"] else ": not measured with one worker"
        yield f"\nbandwidth, {report['transport']}{remark}"
        yield from (f"  {_link(link)}" for link in report["links"])
    if report["gpu_links"]:
        yield "\nGPU to GPU"
        for link in report["gpu_links"]:
            where = "inside a node" if link["same_node"] else "between nodes"
            yield f"  {where}  {_link(link)}  {link['transport']}"


def _link(link: dict[str, Any]) -> str:
    rate = f"failed ({link['error']})" if link["error"] else f"{text.size(link['bytes_per_second'])}/s"
    return f"{link['from']} -> {link['to']}  {rate}" + ("  SLOW" if link["slow"] else "")
