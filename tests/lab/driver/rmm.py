"""As much of rmm as Dask, dask-cuda and distributed-ucxx call, on the stand-in driver.

The real wheel cannot run there: its CUDA runtime wants a private interface of NVIDIA's driver.
A pool here does not grow. It only remembers its maximum, and what does not fit in it is allocated apart.
"""

import ctypes
import sys
import sysconfig
import threading
import weakref
from types import SimpleNamespace

# Older ucxx imports the real wheel's compiled types, which load on any machine. It makes no use of them here.
__path__ = [f"{sysconfig.get_path('platlib')}/rmm"]
_OUT_OF_MEMORY = 2
_ALIGNMENT = 256


def _call(name, *arguments):
    """As the CUDA runtime does, start the driver and take the first visible GPU on first use."""
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    status = driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    if status := status or driver.cuCtxSetCurrent(context) or getattr(driver, name)(*arguments):
        raise (MemoryError if status == _OUT_OF_MEMORY else RuntimeError)(f"{name}: CUDA error {status}")


def _allocate(owner, size):
    pointer = ctypes.c_void_p()
    _call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(size))
    weakref.finalize(owner, _call, "cuMemFree_v2", pointer).atexit = False
    return pointer.value


class PoolMemoryResource:
    def __init__(self, upstream_mr, initial_pool_size=None, maximum_pool_size=None):
        self._start, self._size = _allocate(self, initial_pool_size), initial_pool_size
        self._maximum = maximum_pool_size
        self._taken = {}  # offset -> size
        self._lock = threading.Lock()

    def pool_size(self):
        return self._size

    def _allocate(self, owner, size):
        with self._lock:
            free = 0
            for offset, taken in sorted(self._taken.copy().items()):
                if offset - free >= size:
                    break
                free = offset + taken
            if free + size > self._size:
                return _allocate(owner, size)
            self._taken[free] = size + -size % _ALIGNMENT
        weakref.finalize(owner, self._taken.pop, free)
        return self._start + free


class DeviceBuffer:
    def __init__(self, *, ptr=0, size=0):
        self.size = self.nbytes = size
        self.ptr = (_pool._allocate if _pool else _allocate)(self, size or 1)
        if ptr:
            _call("cuMemcpy", ctypes.c_void_p(self.ptr), ctypes.c_void_p(ptr), ctypes.c_size_t(size))

    @property
    def __cuda_array_interface__(self):
        return {"data": (self.ptr, False), "shape": (self.size,), "strides": None, "typestr": "|u1", "version": 0}

    @staticmethod
    def to_device(b):
        data = bytes(b)
        return DeviceBuffer(ptr=ctypes.cast(data, ctypes.c_void_p).value, size=len(data))

    def tobytes(self):
        host = ctypes.create_string_buffer(self.size)
        _call("cuMemcpy", host, ctypes.c_void_p(self.ptr), ctypes.c_size_t(self.size))
        return host.raw

    def __len__(self):
        return self.size

    def __reduce__(self):
        return DeviceBuffer.to_device, (self.tobytes(),)


def reinitialize(
    pool_allocator=False,
    managed_memory=False,
    initial_pool_size=None,
    maximum_pool_size=None,
    devices=0,
    logging=False,
    log_file_name=None,
):
    global _pool
    _pool = None  # frees the old one first
    if maximum_pool_size and initial_pool_size > maximum_pool_size:
        raise RuntimeError("Initial pool size exceeds the maximum pool size!")
    if pool_allocator:
        _pool = PoolMemoryResource(None, initial_pool_size, maximum_pool_size)


def get_current_device_resource():
    return _pool


_pool = None
mr = SimpleNamespace(PoolMemoryResource=PoolMemoryResource, get_current_device_resource=get_current_device_resource)
sys.modules[f"{__name__}.mr"] = mr  # or the wheel's modules would import their own
