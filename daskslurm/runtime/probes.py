"""Asking UCX and CUDA, inside a worker, what they really use."""

import ctypes
import json
import subprocess
import sys
import uuid
from typing import Any

from daskslurm import text
from daskslurm.runtime import private_names
from daskslurm.runtime.preload import loaded_library
from daskslurm.runtime.private_names import Use

_FIELD_TRANSPORTS = 1 << 3
_MOST_LANES = 64
_FIELD_MEMORY_TYPES = 1 << 2
_CUDA_MEMORY = 1 << 1


class _Lane(ctypes.Structure):
    """ucp_transport_entry_t"""

    _fields_ = (("transport", ctypes.c_char_p), ("device", ctypes.c_char_p))


class _Endpoint(ctypes.Structure):
    """ucp_ep_attr_t. UCX writes only the fields that the mask names."""

    _fields_ = (
        ("mask", ctypes.c_uint64),
        ("name_and_addresses", ctypes.c_char * (32 + 2 * 128)),
        ("lanes", ctypes.POINTER(_Lane)),
        ("lane_count", ctypes.c_uint),
        ("lane_size", ctypes.c_size_t),
    )


class _Context(ctypes.Structure):
    """ucp_context_attr_t"""

    _fields_ = (
        ("mask", ctypes.c_uint64),
        ("request_size", ctypes.c_size_t),
        ("thread_mode", ctypes.c_int),
        ("memory_types", ctypes.c_uint64),
    )


def _ucp_library() -> str | None:
    return loaded_library("libucp.so") or loaded_library("libucp-")


def find_lanes(comm: Any) -> dict[str, Any]:
    """Empty lanes mean that UCX cannot tell."""
    if not comm.peer_address.startswith("ucx"):
        return {}
    library = _ucp_library()
    lanes = (_Lane * _MOST_LANES)()
    endpoint = _Endpoint(_FIELD_TRANSPORTS, b"", lanes, _MOST_LANES, ctypes.sizeof(_Lane))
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
    """UCXX's own answer goes by UCX_TLS alone, so UCX is asked too, which knows what it has loaded."""
    import ucxx

    private_names.require(Use.UCX_QUERIES)
    context, found = ucxx.core._get_ctx().context, _Context(_FIELD_MEMORY_TYPES)
    failed = ctypes.CDLL(_ucp_library()).ucp_context_query(ctypes.c_void_p(context.handle), ctypes.byref(found)) & 0xFF
    return bool(context.cuda_support and (failed or found.memory_types & _CUDA_MEMORY))


def reaches_next_gpu() -> bool:
    """UCX lists cuda_ipc for any peer on the node, but can use it only where one GPU may read the other's memory."""
    can = ctypes.c_int()
    return not ctypes.CDLL("libcuda.so.1").cuDeviceCanAccessPeer(ctypes.byref(can), 0, 1) and bool(can.value)


def find_gpu() -> dict[str, Any]:
    """The GPU that CUDA calls device 0 here. dask-cuda only logs it when no context can be made."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return {"gpu_error": str(error)}
    device, context = ctypes.c_int(), ctypes.c_void_p()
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


def find_gpu_in_child(patience: float) -> dict[str, Any]:
    """For a plain worker. Once it had started CUDA, its tasks could not fork, nor share an exclusive GPU."""
    try:
        child = subprocess.run([sys.executable, "-P", "-m", __name__], stdout=subprocess.PIPE, timeout=patience)
    except subprocess.TimeoutExpired:
        return {}  # a slow driver is no fault; the ready line says that the GPUs are not verified
    if child.returncode:
        return {"gpu_error": f"a process that started CUDA {text.ending(child.returncode)}"}
    return dict(json.loads(child.stdout.splitlines()[-1]))


if __name__ == "__main__":
    print(json.dumps(find_gpu()))
