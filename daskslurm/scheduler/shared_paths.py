"""The import paths of the scheduler and the workers follow the clients that are connected."""

import asyncio
import pickle
from collections.abc import Container, Sequence

import distributed

from daskslurm.process.background import in_time
from daskslurm.scheduler import import_paths
from daskslurm.scheduler.import_paths import Program

_TIMEOUT = 3.0  # A busy worker or a stalled mount must not keep a client out.


class SharedPaths:
    def __init__(self, scheduler: distributed.Scheduler, paths: Sequence[str]) -> None:
        self.paths = self._of_cluster = tuple(paths)
        # The keys are clients, the earliest first. One that is not a script has None.
        self.programs: dict[str, Program | None] = {}
        self._scheduler = scheduler

    def _program(self, client: str) -> Program:
        """Return the client's program. A notebook is taken to work where the cluster was started."""
        return self.programs.get(client) or Program(None, self._of_cluster)

    async def arrange(self, computing: Container[str]) -> dict[str, list[str]]:
        """Put the earliest client's directories first. Return, by client, its modules that an earlier one's hide."""
        clients = sorted(self.programs, key=lambda one: not (self.programs[one] or one in computing))
        programs = {client: self._program(client) for client in clients}
        paths = tuple(dict.fromkeys(path for one in programs.values() for path in one.paths))
        if paths != self.paths[: len(paths)]:
            plugin = import_paths.ImportPaths(paths, self.paths)
            self.paths = tuple(dict.fromkeys([*paths, *self.paths]))
            plugin.setup()
            sending = self._scheduler.register_worker_plugin(None, pickle.dumps(plugin), plugin.name, idempotent=False)
            await asyncio.wait([asyncio.ensure_future(sending)], timeout=_TIMEOUT)
        return await in_time(
            lambda: {client: import_paths.hidden_modules(one, paths) for client, one in programs.items()}, _TIMEOUT, {}
        )
