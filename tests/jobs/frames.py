"""An object that lives on the GPU, and is serialised and pickled in the three ways that a cuDF frame is."""

import random

import rmm
from distributed.protocol import dask_deserialize, dask_serialize
from distributed.protocol.cuda import cuda_deserialize, cuda_serialize


class Frame:
    def __init__(self, data, path="made"):
        self.buffer = data if isinstance(data, rmm.DeviceBuffer) else rmm.DeviceBuffer.to_device(data)
        self.path = path  # how it got here

    def __reduce__(self):
        return Frame, (self.buffer.tobytes(), "pickle")


cuda_serialize.register(Frame)(lambda frame: ({}, [frame.buffer]))
cuda_deserialize.register(Frame)(lambda _, frames: Frame(frames[0], "device"))
dask_serialize.register(Frame)(lambda frame: ({}, [frame.buffer.tobytes()]))
dask_deserialize.register(Frame)(lambda _, frames: Frame(frames[0], "host"))


def make(size):
    return Frame(random.Random(size).randbytes(size))


def examine(frame):
    size = frame.buffer.size
    return frame.path if frame.buffer.tobytes() == random.Random(size).randbytes(size) else "DAMAGED"


def pool():
    """Its size and its maximum."""
    resource = rmm.mr.get_current_device_resource()
    return [resource.pool_size(), resource._maximum] if resource else None
