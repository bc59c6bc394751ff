"""Read and compare the network counters that indicate trouble."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from daskslurm.node import ethtool, rdma, sysfs

LINK, OPERATION, RETRY, CONGESTION = "link error", "operation error", "loss or retry", "congestion"
# Retry counters rise by a few on a clean link.
RETRY_THRESHOLD = 20

# These are the counters of each class. One that saturates has its width in bits after a slash.
_PORT = {
    LINK: """symbol_error/16 link_error_recovery/8 link_downed/8 port_rcv_errors/16
        port_rcv_remote_physical_errors/16 local_link_integrity_errors/4 excessive_buffer_overrun_errors/4""",
    OPERATION: "port_xmit_constraint_errors/8 port_rcv_constraint_errors/8",
    RETRY: "port_xmit_discards/16",
    CONGESTION: "port_xmit_wait/32",
}
_HARDWARE = {
    LINK: "rx_icrc_encapsulated link_downed",
    OPERATION: """req_cqe_error resp_cqe_error req_remote_access_errors resp_remote_access_errors
        req_remote_invalid_request resp_local_length_error retry_exceeded_err""",
    RETRY: """local_ack_timeout_err packet_seq_err implied_nak_seq_err out_of_sequence duplicate_request
        rnr_nak_retry_err out_of_buffer roce_adp_retrans completer_retry_err rcvd_seq_err out_of_seq_request""",
    CONGESTION: "np_cnp_sent np_ecn_marked_roce_packets rp_cnp_handled",
}
# Drivers name their own statistics. The first pattern that matches a counter's name gives its class.
_DRIVER = [
    # These are ignored, as are the rows of single queues.
    (re.compile(r"xdp|xsk|steer_missed|(?<!un)corrected|err_lane|^(rx|tx)[-_]?(queue[-_])?\d+[._]"), None),
    (re.compile(r"crc|fcs|uncorrect|symbol_err|align|carrier|link_down|frame_err|length_err|jabber"), LINK),
    (re.compile(r"pause|ecn|xon|xoff|allowance"), CONGESTION),
    (re.compile(r"drop|discard|missed|out_of_buffer|no_buf|fifo|overrun|over_err"), RETRY),
    (re.compile(r"(^|[._])(err|errors?|timeouts?)($|[._])"), OPERATION),
]


@dataclass(frozen=True)
class Counter:
    device: str  # with its port: mlx5_0:1, or ib0
    name: str
    kind: str
    bits: int = 64


@dataclass(frozen=True)
class Change:
    device: str
    counter: str
    kind: str
    rise: int = 0
    note: str = ""  # saturated, reset or unreadable: the rise is then a lower bound

    @property
    def alarming(self) -> bool:
        return self.kind != CONGESTION and self.rise >= (RETRY_THRESHOLD if self.kind == RETRY else 1)


@dataclass(frozen=True)
class Comparison:
    compared: int = 0
    changes: list[Change] = field(default_factory=list)


Reading = dict[Counter, int | None]


def driver_class(name: str) -> str | None:
    return next((kind for pattern, kind in _DRIVER if pattern.search(name.lower())), None)


def read_ports(root: Path = rdma.INFINIBAND) -> Reading:
    """Read only the counters in the tables, since on a real adapter each read is a query to the firmware."""
    reading: Reading = {}
    for device, directory in rdma.port_directories(root):
        for folder, table in (("counters", _PORT), ("hw_counters", _HARDWARE)):
            present = set(sysfs.names(directory / folder))
            for kind, entries in table.items():
                for name, _, bits in (entry.partition("/") for entry in entries.split()):
                    if name in present:
                        reading[Counter(device, name, kind, int(bits or 64))] = _value(directory / folder / name)
    return reading


def _value(path: Path) -> int | None:
    value = sysfs.number(path)
    if value and path.name.endswith("_cqe_error"):  # It includes flushes, which every close causes.
        return max(0, value - (sysfs.number(path.with_name(path.name.replace("_error", "_flush_error"))) or 0))
    return value


def read_interfaces(names: Iterable[str], net: Path = Path("/sys/class/net")) -> Reading:
    reading: Reading = {}
    for interface in names:
        for name, value in ethtool.statistics(interface).items():
            if kind := driver_class(name):
                reading[Counter(interface, name, kind)] = value
        if (downs := sysfs.number(net / interface / "carrier_down_count")) is not None:
            reading[Counter(interface, "carrier_down_count", LINK)] = downs
    return reading


def compare(before: Reading, after: Reading) -> Comparison:
    compared, changes = 0, []
    for counter, old in before.items():
        new = after.get(counter)
        rise, note = 0, ""
        if old is None or new is None:
            note = "unreadable"
        elif new < old:
            rise, note = new, "reset"
        else:
            rise = new - old
            note = "saturated" if new == 2**counter.bits - 1 else ""
        if not note:
            compared += 1
        if rise or note:
            changes.append(Change(counter.device, counter.name, counter.kind, rise, note))
    return Comparison(compared, changes)
