"""Find RDMA ports in sysfs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from daskslurm.node import sysfs

INFINIBAND = Path("/sys/class/infiniband")


@dataclass(frozen=True)
class Port:
    name: str  # mlx5_0:1, as UCX writes it
    state: str
    rate: float  # Gbit/s
    link_layer: str

    @property
    def active(self) -> bool:
        return self.state == "ACTIVE"


def port_directories(root: Path = INFINIBAND) -> Iterator[tuple[str, Path]]:
    for device in sysfs.names(root):
        for number in sysfs.names(root / device / "ports"):
            yield f"{device}:{number}", root / device / "ports" / number


def find_ports(root: Path = INFINIBAND) -> list[Port]:
    ports = []
    for name, directory in port_directories(root):
        rate = re.match(r"\d+(\.\d+)?", sysfs.read(directory / "rate"))
        state = sysfs.read(directory / "state").rpartition(" ")[2] or "UNKNOWN"
        ports.append(Port(name, state, float(rate[0]) if rate else 0, sysfs.read(directory / "link_layer")))
    return ports
