"""Whether Slurm hands out a node's GPUs."""

import re
from collections.abc import Collection

from daskslurm.errors import DaskSlurmError
from daskslurm.slurm import commands


def without_gpus(nodes: Collection[str]) -> set[str]:
    """The nodes on which Slurm is known to manage no GPU. It cannot be known where scontrol does not work."""
    try:
        shown = commands.run(["scontrol", "--oneliner", "show", "node", ",".join(nodes)]).stdout
    except DaskSlurmError:
        return set()
    listed = re.findall(r"^NodeName=(\S+) .*? Gres=(\S*)", shown, re.MULTILINE)
    return {name for name, gres in listed if not re.search(r"(^|,)gpu\b", gres)}
