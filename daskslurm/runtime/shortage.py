"""Tells all of a node's workers when the node is short of memory, whoever has taken it."""

import asyncio
import os
from multiprocessing import connection

import psutil

from daskslurm.node.room import Room

_LOOK_EVERY = 0.1
# Shares of the job's memory here that are left. The command can take a gigabyte before the workers have heard.
_SHORT, _AMPLE = 0.35, 0.4


class Shortage:
    def __init__(self, memory: int) -> None:
        self.flag, self._raiser = connection.Pipe(duplex=False)  # it holds one message while the node is short
        self._memory = memory

    async def watch(self) -> None:
        agent = psutil.Process(os.getppid()).ppid()
        room, short = Room(self._memory, agent), False
        while True:
            left = room.left() / self._memory
            if not short and left < _SHORT:
                short = True
                self._raiser.send_bytes(b"")
            elif short and left > _AMPLE:
                short = False
                self.flag.recv_bytes()
            await asyncio.sleep(_LOOK_EVERY)
