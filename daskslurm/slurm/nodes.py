"""Ask Slurm's controller about nodes."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass

from daskslurm import text
from daskslurm.errors import DaskSlurmError
from daskslurm.slurm import clusters, commands, task


@dataclass(frozen=True)
class Node:
    cpus: int  # that jobs can have
    cpus_per_core: int
    memory: int
    has_gpus: bool  # that Slurm manages
    architecture: str = ""  # unknown until it has booted


def describe(names: Collection[str], cluster: str = "") -> dict[str, Node]:
    """Return the nodes by name, or none if node data is private or scontrol does not work."""
    try:
        return parse(
            commands.ask(["scontrol", *clusters.options(cluster), "--oneliner", "show", "node", text.hosts(names)])
        )
    except DaskSlurmError:
        return {}


def parse(shown: str) -> dict[str, Node]:
    nodes = {}
    for line in re.findall(r"^NodeName=.*", shown, re.MULTILINE):
        values = dict(reversed(re.findall(r"(\w+)=(\S*)", line)))  # Free text comes last.
        numbers = {key: int(value) for key, value in values.items() if value.isdecimal()}
        total = numbers.get("CPUTot", 1)
        cores = numbers.get("Sockets", 0) * numbers.get("CoresPerSocket", 0)
        nodes[values["NodeName"]] = Node(
            cpus=numbers.get("CPUEfctv") or total,
            cpus_per_core=max(1, total // (cores or total)),
            memory=(numbers.get("RealMemory", 0) - numbers.get("MemSpecLimit", 0)) * task.MIB,
            has_gpus=bool(re.search(r"(^|,)gpu\b", values.get("Gres", ""))),
            architecture=values.get("Arch", ""),
        )
    return nodes


def without_gpus(nodes: dict[str, Node]) -> tuple[str, ...]:
    return tuple(name for name, node in nodes.items() if not node.has_gpus)


def foreign_architecture(partition: str | None, cluster: str) -> str:
    """Return the architecture of a partition, or of the default one, if none of its nodes matches this machine's."""
    try:
        shown = commands.run(["sinfo", *clusters.options(cluster), "--noheader", "--format=%P %N"]).stdout
    except DaskSlurmError:
        return ""
    rows = [line.split() for line in shown.splitlines() if len(line.split()) == 2]
    wanted = partition.split(",") if partition else [name.rstrip("*") for name, _ in rows if name.endswith("*")]
    names = [node for name, hosts in rows if name.rstrip("*") in wanted for node in task.expand(hosts)]
    if not names:
        return ""
    for sample in (names[:1], names):  # One node is enough at most sites.
        found = {node.architecture for node in describe(sample, cluster).values()}
        if found & {os.uname().machine, ""}:
            return ""
    return min(found, default="")
