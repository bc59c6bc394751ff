"""Find IPv4 addresses, the links under them, and the kernel's routes."""

import ipaddress
import socket
from dataclasses import dataclass
from pathlib import Path

import psutil

from daskslurm.node import sysfs

NET = Path("/sys/class/net")
_ARPHRD_INFINIBAND = 32
_CONTAINER_BRIDGES = ("docker", "virbr", "podman", "cni", "lxcbr", "lxdbr")


@dataclass(frozen=True)
class Interface:
    name: str
    address: str
    prefix: int
    kind: str = "ethernet"  # or infiniband, slingshot, loopback
    speed: int = 0  # Mbit/s, 0 if unknown

    @property
    def subnet(self) -> ipaddress.IPv4Network:
        return ipaddress.IPv4Network((self.address, self.prefix), strict=False)

    @property
    def leads_out(self) -> bool:
        """Return whether another node could be reached through this interface."""
        address = ipaddress.IPv4Address(self.address)
        return not (address.is_loopback or address.is_link_local or self.name.startswith(_CONTAINER_BRIDGES))


def find_interfaces(net: Path = NET) -> list[Interface]:
    found = []
    for name, addresses in psutil.net_if_addrs().items():
        device = net / name.partition(":")[0]
        if sysfs.read(device / "operstate") in ("down", "lowerlayerdown"):
            continue
        for entry in addresses:
            if entry.family == socket.AF_INET:
                prefix = ipaddress.IPv4Network(f"0.0.0.0/{entry.netmask or 32}").prefixlen
                kind = "loopback" if entry.address.startswith("127.") else _kind(device)
                found.append(Interface(name, entry.address, prefix, kind, sysfs.number(device / "speed") or 0))
    return found


def _kind(device: Path) -> str:
    if sysfs.number(device / "type") == _ARPHRD_INFINIBAND:
        return "infiniband"
    return "slingshot" if (device / "device/driver").resolve().name.startswith("cxi") else "ethernet"


def source_for(destination: str) -> str | None:
    """Return the address that the kernel would send from. Connecting a UDP socket sends nothing."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((destination, 9))
        except OSError:
            return None
        return str(probe.getsockname()[0])


def own_name_addresses() -> list[str]:
    try:
        return socket.gethostbyname_ex(socket.gethostname())[2]
    except (OSError, UnicodeError):
        return []
