"""What a site's or a user's UCX variables leave of a mode."""

import re
from collections.abc import Iterator

from daskslurm import text
from daskslurm.node.facts import NodeFacts
from daskslurm.node.rdma import Port
from daskslurm.settings.options import Settings

# For each use: the names in UCX_TLS that allow it, and those that after ^ rule it out.
_TRANSPORTS = {
    "RDMA": (r"ib|(rc|ud|dc)(_\w+)?|srd", {"ib"}),
    "GPU memory": (r"cuda(_copy)?", {"cuda", "cuda_copy"}),
    "NVLink": (r"cuda(_ipc)?", {"cuda", "cuda_ipc"}),
}


def of_workers(node: NodeFacts, settings: Settings) -> dict[str, str]:
    return node.variables | settings.env | settings.worker_env


def usable_ports(node: NodeFacts, settings: Settings) -> list[Port]:
    """The active RDMA ports that UCX_NET_DEVICES allows."""
    devices = of_workers(node, settings).get("UCX_NET_DEVICES", "all")
    named = set(devices.lstrip("^").split(","))

    def allowed(port: Port) -> bool:
        listed = bool(named & {"all", port.name, port.name.partition(":")[0]})
        return listed != devices.startswith("^")

    return [port for port in node.ports if port.active and allowed(port)]


def _allows(selection: str, transport: str, families: set[str]) -> bool:
    """`selection` is in UCX_TLS's form: a list, or after ^ a list of what to leave out."""
    names = set(selection.lower().lstrip("^").split(","))
    if selection.startswith("^"):
        return not names & families
    return "all" in names or any(re.fullmatch(transport, name.lstrip("\\")) for name in names)


def warnings(node: NodeFacts, settings: Settings, mode: str, needs: dict[str, bool]) -> Iterator[str]:
    """`needs` says, for each use in `_TRANSPORTS`, whether the mode has it on this node."""
    variables = of_workers(node, settings)
    selection = variables.get("UCX_TLS") or "all"
    if lost := [use for use in needs if needs[use] and not _allows(selection, *_TRANSPORTS[use])]:
        yield f"UCX_TLS={selection} rules out {' and '.join(lost)} in mode {mode}; unset it"
    if needs["RDMA"] and (devices := variables.get("UCX_NET_DEVICES")):
        yield from _ports_left_out(node, usable_ports(node, settings), f"UCX_NET_DEVICES={devices}")
    if "polling" in variables.get("UCXPY_PROGRESS_MODE", ""):
        yield f"UCXPY_PROGRESS_MODE={variables['UCXPY_PROGRESS_MODE']} makes idle workers spin; unset it"
    if "DASK_RMM__POOL_SIZE" in variables:
        yield "DASK_RMM__POOL_SIZE gives every process a pool, so it is left out; use --rmm-pool-size"


def _ports_left_out(node: NodeFacts, usable: list[Port], setting: str) -> Iterator[str]:
    """Sites list their compute rails to keep UCX off the storage ports, so a part of the ports is no fault."""
    if not usable:
        yield f"{setting} leaves no active RDMA port; unset it"
    elif len(usable) == 1 and len(node.gpus) > 1:
        (only,) = usable
        equals = [port for port in node.ports if port.active and port.link_layer == only.link_layer]
        if others := [port.name for port in equals if port.rate >= only.rate and port != only]:
            shared = f"{setting} puts all {len(node.gpus)} GPUs on one port"
            yield f"{shared}; add those of {', '.join(text.few(others, 4))} that lead to the other nodes"
