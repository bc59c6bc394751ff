"""The checks send a block of GPU memory, which is serialised as a cuDF frame or a CuPy array is.

Dask's own serialisers for an RMM buffer would import numba, which is slow.
"""

import rmm
from distributed.protocol.cuda import cuda_deserialize, cuda_serialize
from distributed.protocol.serialize import dask_deserialize, dask_serialize


class DeviceBlock:
    def __init__(self, buffer: rmm.DeviceBuffer) -> None:
        self.buffer = buffer

    @classmethod
    def of(cls, data: bytes) -> "DeviceBlock":
        return cls(rmm.DeviceBuffer.to_device(data))

    def __bytes__(self) -> bytes:
        return bytes(self.buffer.tobytes())

    def __len__(self) -> int:
        return int(self.buffer.size)


cuda_serialize.register(DeviceBlock, lambda block: ({}, [block.buffer]))
cuda_deserialize.register(DeviceBlock, lambda _, frames: DeviceBlock(frames[0]))
dask_serialize.register(DeviceBlock, lambda block: ({}, [bytes(block)]))
dask_deserialize.register(DeviceBlock, lambda _, frames: DeviceBlock.of(bytes(frames[0])))
