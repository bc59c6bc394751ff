"""Read a driver's statistics, as `ethtool -S` does. The ioctl needs no privilege."""

import ctypes
import fcntl
import socket
import struct

_SIOCETHTOOL = 0x8946
_GSTRINGS, _GSTATS, _GSSET_INFO = 0x1B, 0x1D, 0x37
_STATISTICS = 1
_NAME_SIZE = 32
# The kernel writes as many entries as the driver has now, which may be more than a moment ago.
_SPARE_ENTRIES = 4096


def statistics(interface: str) -> dict[str, int]:
    """Return the statistics by name, or none if the driver has none or refuses."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:

        def ask(header: bytes, room: int) -> bytes:
            buffer = ctypes.create_string_buffer(header, len(header) + room)
            request = struct.pack("16sP", interface.partition(":")[0].encode(), ctypes.addressof(buffer))
            fcntl.ioctl(handle, _SIOCETHTOOL, request.ljust(40, b"\0"))
            return buffer.raw

        try:
            mask, count = struct.unpack("8xQI", ask(struct.pack("IIQ", _GSSET_INFO, 0, 1 << _STATISTICS), 4))
            if not mask or not count:
                return {}
            room = count + _SPARE_ENTRIES
            names = ask(struct.pack("III", _GSTRINGS, _STATISTICS, count), room * _NAME_SIZE)
            values = ask(struct.pack("II", _GSTATS, count), room * 8)
        except OSError:
            return {}
    if struct.unpack_from("8xI", names) != (count,) or struct.unpack_from("4xI", values) != (count,):
        return {}
    labels = struct.unpack_from(f"{_NAME_SIZE}s" * count, names, 12)
    return {
        label.partition(b"\0")[0].decode(errors="replace").strip(): value
        for label, value in zip(labels, struct.unpack_from(f"{count}Q", values, 8), strict=True)
    }
