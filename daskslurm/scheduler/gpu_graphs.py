"""A scheduler on a host with no GPU cannot read a graph that holds GPU objects. Dask blames the environment."""

import re
import socket

from distributed.protocol.serialize import Serialized, deserialize, register_serialization_family

from daskslurm import text
from daskslurm.protocol.roles import GPU_GRAPH_ADVICE
from daskslurm.scheduler.loadable import GPU_LIBRARIES

# A pickle holds a module's name as a short string: an opcode, its length, and then the text.
_NAMES = "|".join(map(re.escape, (*GPU_LIBRARIES, "torch", "jax"))).encode()
_GPU_MODULE = re.compile(rb"\x8c.(?:%s)[\x94.]" % _NAMES, re.DOTALL)
_ALREADY_READ = "daskslurm-already-read"
register_serialization_family(_ALREADY_READ, None, lambda header, frames: frames[0])


def read(graph: Serialized) -> tuple[Serialized, str]:
    """Read a graph that names a GPU library. Return it in a form for Dask, and if that fails, the cause and the fix."""
    if not _GPU_MODULE.search(graph.frames[0]):
        return graph, ""
    try:
        return Serialized({"serializer": _ALREADY_READ}, [deserialize(graph.header, graph.frames)]), ""
    except (ModuleNotFoundError, AttributeError):  # Dask's own message about the environment is right for these.
        return graph, ""
    except Exception as error:
        cause = f"the scheduler on {socket.gethostname()} failed to read a graph ({text.exception(error)})"
        return graph, f"{cause}; it has no GPU, so {GPU_GRAPH_ADVICE}"
