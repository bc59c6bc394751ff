"""Define the checks that workers run before "ready" and for `doctor`, and their results."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Probe:
    worker: str
    peer: str | None
    gpu: bool  # ask CUDA which GPU the worker has
    cuda: bool = False  # It is a dask-cuda worker, so it must be able to send device memory.
    gpu_peers: tuple[str, ...] = ()  # the workers that it sends device memory to


@dataclass(frozen=True)
class Finding:
    worker: str
    peer: str | None = None
    lanes: tuple[tuple[str, ...], ...] = ()  # transport and device
    library: str = ""
    gpu: str = ""
    gpu_error: str = ""
    unreachable: str = ""  # why the worker cannot reach its peer
    silent: str = ""  # why the scheduler cannot reach the worker
    device_error: str = ""  # why it cannot send device memory
    device_moved: bool = False
    same_host: bool = False  # as its peer, where that is in another job


@dataclass(frozen=True)
class Measurement:
    worker: str
    peer: str
    device: bool  # GPU memory, not the host's
    same_node: bool
    rate: float = 0  # bytes per second
    lanes: tuple[tuple[str, ...], ...] = ()
    peer_access: bool = False  # its GPU can read the memory of the next on its node
    error: str = ""
