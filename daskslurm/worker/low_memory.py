"""The nannies' process tells all of a node's workers when the node is low on memory, whatever has taken it."""

import asyncio
import logging
from multiprocessing import connection

from daskslurm.node.memory import JobMemory

logger = logging.getLogger("distributed.nanny")

_CHECK_EVERY = 0.1
# These are free shares of the job's memory here. The command can take a gigabyte before the workers react.
_LOW, _AMPLE = 0.35, 0.4


class LowMemoryMonitor:
    def __init__(self, job_memory: JobMemory) -> None:
        self.flag, self._flag_writer = connection.Pipe(duplex=False)  # The pipe holds one message while memory is low.
        self._job_memory = job_memory
        self._permanent = False

    def make_permanent(self) -> None:
        if not self._permanent:
            logger.info("A worker was killed, perhaps for memory, so workers here no longer keep freed memory")
        self._permanent = True

    async def watch(self) -> None:
        is_low = False
        while True:
            left = 0 if self._permanent else self._job_memory.left() / self._job_memory.memory
            if not is_low and left < _LOW:
                is_low = True
                self._flag_writer.send_bytes(b"")
            elif is_low and left > _AMPLE:
                is_low = False
                self.flag.recv_bytes()
            await asyncio.sleep(_CHECK_EVERY)
