"""Find out whether a site's or a user's UCX variables rule out a part of a mode."""

import re
from collections.abc import Iterator
from enum import Enum

from daskslurm import text
from daskslurm.node.facts import NodeFacts
from daskslurm.node.rdma import Port
from daskslurm.settings.options import Settings


class Capability(Enum):
    """A mode may need these of UCX. The values are shown in warnings."""

    RDMA = "RDMA"
    GPU_MEMORY = "GPU memory"
    NVLINK = "NVLink"


# Each capability has a pattern for the names in UCX_TLS that allow it, and the names that rule it out after a ^.
_TRANSPORTS = {
    Capability.RDMA: (r"ib|(rc|ud|dc)(_\w+)?|srd", {"ib"}),
    Capability.GPU_MEMORY: (r"cuda(_copy)?", {"cuda", "cuda_copy"}),
    Capability.NVLINK: (r"cuda(_ipc)?", {"cuda", "cuda_ipc"}),
}


def usable_ports(node: NodeFacts, settings: Settings) -> list[Port]:
    """Return the active RDMA ports that UCX_NET_DEVICES allows."""
    devices = node.worker_variables(settings).get("UCX_NET_DEVICES", "all")
    named = set(devices.lstrip("^").split(","))

    def allowed(port: Port) -> bool:
        listed = bool(named & {"all", port.name, port.name.partition(":")[0]})
        return listed != devices.startswith("^")

    return [port for port in node.ports if port.active and allowed(port)]


def _allows(selection: str, transport: str, families: set[str]) -> bool:
    """Return whether a value of UCX_TLS allows a transport. After a ^, it lists those to leave out."""
    names = set(selection.lower().lstrip("^").split(","))
    if selection.startswith("^"):
        return not names & families
    return "all" in names or any(re.fullmatch(transport, name.lstrip("\\")) for name in names)


def warnings(node: NodeFacts, settings: Settings, mode: str, needs: dict[Capability, bool]) -> Iterator[str]:
    """Yield warnings about the variables. `needs` says which capabilities the mode uses on this node."""
    variables = node.worker_variables(settings)
    selection = variables.get("UCX_TLS") or "all"
    if lost := [one.value for one in needs if needs[one] and not _allows(selection, *_TRANSPORTS[one])]:
        yield f"UCX_TLS={selection} rules out {' and '.join(lost)} in mode {mode}; unset it"
    if needs[Capability.RDMA] and (devices := variables.get("UCX_NET_DEVICES")):
        yield from _ports_left_out(node, usable_ports(node, settings), f"UCX_NET_DEVICES={devices}")
    if "polling" in variables.get("UCXPY_PROGRESS_MODE", ""):
        yield f"UCXPY_PROGRESS_MODE={variables['UCXPY_PROGRESS_MODE']} makes idle workers spin; unset it"
    if "DASK_RMM__POOL_SIZE" in variables:
        yield "DASK_RMM__POOL_SIZE gives every process a pool, so it is left out; use --rmm-pool-size"


def _ports_left_out(node: NodeFacts, usable: list[Port], setting: str) -> Iterator[str]:
    """Warn if too few ports are left. Sites list their compute rails, so leaving some ports out is normal."""
    if not usable:
        yield f"{setting} leaves no active RDMA port; unset it"
    elif len(usable) == 1 and len(node.gpus) > 1:
        (only,) = usable
        equals = [port for port in node.ports if port.active and port.link_layer == only.link_layer]
        if others := [port.name for port in equals if port.rate >= only.rate and port != only]:
            shared = f"{setting} puts all {len(node.gpus)} GPUs on one port"
            yield f"{shared}; add those of {', '.join(text.few(others, 4))} that lead to the other nodes"
