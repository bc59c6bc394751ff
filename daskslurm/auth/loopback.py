"""The kernel's tables say which account owns a socket on localhost."""

import errno
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple

Address = tuple[str, int]

_LISTENING = "0A"
_UNMAPPED_UID = 65534  # A user namespace shows this for every account that it does not know.
_READINGS = 2  # The table can skip a row when other sockets close while it is being read.


class _Socket(NamedTuple):
    local: Address
    remote: Address
    listens: bool
    is_own: bool


def is_own_caller(caller: Address, listener: Address) -> bool:
    """Return whether the calling end of this connection belongs to this account."""
    rows = (one for _ in range(_READINGS) for one in _sockets(caller[1]))
    return next((one.is_own for one in rows if (one.local, one.remote) == (caller, listener)), False)


def is_own_listener(port: int, address: str = "127.0.0.1") -> bool:
    """Return whether this account listens on that address and port, and no other account on any with that port."""
    listeners = [one for one in _sockets(port) if one.listens]
    return any(one.local[0] in (address, "0.0.0.0") for one in listeners) and all(one.is_own for one in listeners)


def reserve_ipv6(port: int) -> socket.socket | None:
    """Keep other accounts off [::1], which callers of `localhost` try first. Raises OSError if the port is taken."""
    reserved = None
    try:
        reserved = socket.socket(socket.AF_INET6)
        reserved.bind(("::1", port))
    except OSError as error:
        if reserved:
            reserved.close()
        if error.errno == errno.EADDRINUSE:
            raise
        return None  # This host has no IPv6.
    return reserved


def _sockets(port: int) -> Iterator[_Socket]:
    """Yield this host's TCP sockets that have that local port."""
    ending = f":{port:04X}"
    for name in ("tcp", "tcp6"):
        with suppress(OSError), open(f"/proc/net/{name}") as table:
            for row in (line.split() for line in table if ending in line):
                if row[1].endswith(ending):
                    uid = int(row[7])
                    is_open = row[9] != "0"  # A socket that was closed is listed as root's.
                    is_own = is_open and uid == os.geteuid() != _UNMAPPED_UID
                    yield _Socket(_address(row[1]), _address(row[2]), row[3] == _LISTENING, is_own)


def _address(listed: str) -> Address:
    """Parse an address, which the kernel writes as 32-bit words in this machine's byte order."""
    words, _, port = listed.partition(":")
    host = ip_address(b"".join(struct.pack("=I", int(words[at : at + 8], 16)) for at in range(0, len(words), 8)))
    return str(getattr(host, "ipv4_mapped", None) or host), int(port, 16)
