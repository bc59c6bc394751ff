"""A worker asks UCX and CUDA which transports and devices they really use."""

import ctypes
import json
import subprocess
import sys
import uuid
from pathlib import Path
from typing import Any

from daskslurm import compat, text
from daskslurm.compat import Feature

_FIELD_TRANSPORTS = 1 << 3
_MAX_LANES = 64
_FIELD_MEMORY_TYPES = 1 << 2
_CUDA_MEMORY = 1 << 1


class _Lane(ctypes.Structure):
    """Mirrors `ucp_transport_entry_t`."""

    _fields_ = (("transport", ctypes.c_char_p), ("device", ctypes.c_char_p))


class _Endpoint(ctypes.Structure):
    """Mirrors `ucp_ep_attr_t`. UCX writes only the fields that the mask names."""

    _fields_ = (
        ("mask", ctypes.c_uint64),
        ("name_and_addresses", ctypes.c_char * (32 + 2 * 128)),
        ("lanes", ctypes.POINTER(_Lane)),
        ("lane_count", ctypes.c_uint),
        ("lane_size", ctypes.c_size_t),
    )


class _Context(ctypes.Structure):
    """Mirrors `ucp_context_attr_t`."""

    _fields_ = (
        ("mask", ctypes.c_uint64),
        ("request_size", ctypes.c_size_t),
        ("thread_mode", ctypes.c_int),
        ("memory_types", ctypes.c_uint64),
    )


def _ucp_library() -> str | None:
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    paths = [line.split(maxsplit=5)[5] for name in ("/libucp.so", "/libucp-") for line in lines if name in line]
    return paths[0] if paths else None


def find_lanes(comm: Any) -> dict[str, Any]:
    """Return the UCX library and the lanes of a connection. The lanes are empty if UCX cannot tell."""
    if not comm.peer_address.startswith("ucx"):
        return {}
    library = _ucp_library()
    lanes = (_Lane * _MAX_LANES)()
    endpoint = _Endpoint(_FIELD_TRANSPORTS, b"", lanes, _MAX_LANES, ctypes.sizeof(_Lane))
    try:
        query = ctypes.CDLL(library).ucp_ep_query
        failed = query(ctypes.c_void_p(comm.ep.ucp_endpoint), ctypes.byref(endpoint)) & 0xFF
    except (OSError, AttributeError):
        failed = True
    used = [] if failed else lanes[: endpoint.lane_count]
    # The connection manager's lane carries no data, and names no device.
    pairs = [(lane.transport.decode(), (lane.device or b"").decode()) for lane in used[1:] if lane.transport]
    return {"library": library or "", "lanes": pairs}


def ucx_has_cuda() -> bool:
    """Return whether UCX has loaded a CUDA transport. UCXX's own answer goes by UCX_TLS alone."""
    import ucxx

    compat.require(Feature.UCX_QUERIES)
    context = ucxx.core._get_ctx().context
    found = _Context(_FIELD_MEMORY_TYPES)
    failed = ctypes.CDLL(_ucp_library()).ucp_context_query(ctypes.c_void_p(context.handle), ctypes.byref(found)) & 0xFF
    return bool(context.cuda_support and (failed or found.memory_types & _CUDA_MEMORY))


def reaches_next_gpu() -> bool:
    """Return whether this GPU may read the next one's memory. UCX lists cuda_ipc even where it may not."""
    can = ctypes.c_int()
    return not ctypes.CDLL("libcuda.so.1").cuDeviceCanAccessPeer(ctypes.byref(can), 0, 1) and bool(can.value)


def find_gpu() -> dict[str, Any]:
    """Return the id of CUDA's device 0, or the error, which dask-cuda would only log."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return {"gpu_error": str(error)}
    device = ctypes.c_int()
    context = ctypes.c_void_p()
    status = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    )
    if status:
        return {"gpu_error": f"CUDA error {status}"}
    identity = ctypes.create_string_buffer(16)
    # The second version tells MIG slices apart; the first gives their parent.
    if not hasattr(driver, "cuDeviceGetUuid_v2") or driver.cuDeviceGetUuid_v2(identity, device):
        return {}
    return {"gpu": str(uuid.UUID(bytes=identity.raw))}


def find_gpu_in_child(timeout: float) -> dict[str, Any]:
    """Run `find_gpu` in a child. If a plain worker started CUDA, its tasks could not fork or share an exclusive GPU."""
    try:
        child = subprocess.run([sys.executable, "-P", "-m", __name__], stdout=subprocess.PIPE, timeout=timeout)
    except subprocess.TimeoutExpired:
        return {}  # A slow driver is no fault. The ready line says that the GPUs are not verified.
    if child.returncode:
        return {"gpu_error": f"a process that started CUDA {text.ending(child.returncode)}"}
    return dict(json.loads(child.stdout.splitlines()[-1]))


if __name__ == "__main__":
    print(json.dumps(find_gpu()))
