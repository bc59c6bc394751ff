"""What the head asks of the workers before "ready" and for `doctor`, and what they find."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Probe:
    worker: str
    peer: str | None
    gpu: bool  # ask CUDA which GPU the worker has
    cuda: bool = False  # it is dask-cuda's, so it must be able to send device memory
    gpu_peers: tuple[str, ...] = ()  # to whom it sends some


@dataclass(frozen=True)
class Finding:
    worker: str
    peer: str | None = None
    lanes: tuple[tuple[str, ...], ...] = ()  # transport and device
    library: str = ""
    gpu: str = ""
    gpu_error: str = ""
    unreachable: str = ""  # the peer, for the worker
    silent: str = ""  # the worker, for the scheduler
    device_error: str = ""  # why it cannot send device memory
    device_moved: bool = False
    same_host: bool = False  # as a peer in another job


@dataclass(frozen=True)
class Measurement:
    """One worker's rate to another."""

    worker: str
    peer: str
    device: bool  # GPU memory, not the host's
    same_node: bool
    rate: float = 0  # bytes per second
    lanes: tuple[tuple[str, ...], ...] = ()
    peer_access: bool = False  # its GPU can read the memory of the next on its node
    error: str = ""
