"""Workers run the code that a new client has, or else its tasks are refused.

A worker keeps each module as it first imported it. If the user has edited one since, the worker is restarted, unless
that would take results or code from somebody else.
"""

import asyncio
import importlib
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import distributed

from daskslurm import polling, text
from daskslurm.imports import own_modules
from daskslurm.process.background import in_time
from daskslurm.scheduler import import_paths
from daskslurm.scheduler.shared_paths import SharedPaths

# A client allows 30 s to connect. That covers up to four reads of files, and one of each other wait.
_READ_TIMEOUT, _RELEASE_TIMEOUT, _RESTART_TIMEOUT = 3.0, 1.0, 15.0
_SCHEDULER = ""  # It stands in for a worker's address.


@dataclass(frozen=True)
class _Refusal:
    message: str
    modules: Collection[str] | None = None  # Only a pickle that names one of these is refused; with None, any is.

    def applies_to(self, frames: Iterable[Any]) -> bool:
        if self.modules is None:
            return True
        # A pickle holds a module's name as a short string: an opcode, its length, and then the text.
        names = b"|".join(re.escape(name.encode()) for name in self.modules)
        pattern = re.compile(rb"\x8c.(?:%s)[\x94.]" % names, re.DOTALL)
        return any(pattern.search(frame) for frame in frames)


class ClientCode(distributed.SchedulerPlugin):
    name = "daskslurm-client-code"

    def __init__(self, scheduler: distributed.Scheduler, paths: Sequence[str], warn: Callable[[str], None]) -> None:
        self._scheduler = scheduler
        self._warn = warn
        self._shared = SharedPaths(scheduler, paths)
        self._processes_seen: set[str] = set()
        self._imported: dict[str, dict[str, tuple[str, str]]] = defaultdict(dict)  # worker -> name -> path, digest
        self._computing: set[str] = set()  # These connected clients have submitted tasks.
        self._edited: dict[str, _Refusal] = {}  # by client
        self._hidden: dict[str, _Refusal] = {}
        self._lock = asyncio.Lock()
        own_modules.ImportRecorder(lambda *module: self.record([module], _SCHEDULER))

    def record(self, modules: Iterable[Sequence[str]], worker: str) -> None:
        self._imported[worker].update({name: (path, digest) for name, path, digest in modules})

    async def prepare_for(self, client: str, address: str) -> None:
        program = await in_time(lambda: import_paths.of_client(client, address), _READ_TIMEOUT, None)
        async with self._lock:
            self._shared.programs[client] = program
            await self._arrange_paths()
            # A script that connects a second time has not loaded its modules again, so its workers must not either.
            if not (program and program.process in self._processes_seen):
                await self._refresh(client, _RELEASE_TIMEOUT)
            if program and client not in self._edited:
                self._processes_seen.add(program.process)

    async def check_graph(self, client: str, frames: Sequence[Any]) -> str:
        """Return why this client's pickled graph must not run, if it must not."""
        if self._refusal(client, frames):  # Its cause may have gone meanwhile.
            async with self._lock:
                await self._arrange_paths()
                if client in self._edited:
                    await self._refresh(client, 0)
        if not (refusal := self._refusal(client, frames)) and client in self._shared.programs:
            self._computing.add(client)
        return refusal

    def check_run(self, frames: Sequence[Any]) -> str:
        """Return why a `client.run` must not run. Its caller is unknown, so every computing client must be refused."""
        refusals = {client: self._refusal(client, frames) for client in self._shared.programs}
        return next(filter(None, refusals.values()), "") if all(map(refusals.get, self._computing)) else ""

    def _refusal(self, client: str, frames: Sequence[Any]) -> str:
        refusals = (self._edited.get(client), self._hidden.get(client))
        return next((one.message for one in refusals if one and one.applies_to(frames)), "")

    async def _arrange_paths(self) -> None:
        hidden = await self._shared.arrange(self._computing)
        message = "two clients each have their own {}, and workers have the other's; rename one, or run them in turn"
        self._hidden = {one: _Refusal(message.format(_listed(names)), names) for one, names in hidden.items() if names}

    async def _outdated(self) -> list[tuple[str, str]]:
        """Return each worker and module whose file has changed since the worker imported it."""
        imported = {worker: dict(modules) for worker, modules in self._imported.copy().items()}
        files = {path for modules in imported.values() for path, _ in modules.values()}
        now = await in_time(lambda: {path: own_modules.digest(path) for path in files}, _READ_TIMEOUT, None)
        if now is None:
            self._warn("your modules could not be read in time, so workers may have them as before an edit")
            return []
        # A file that is missing here may be on another node's own disk, unless it was beside a script.
        shared = tuple(os.path.join(directory, "") for directory in self._shared.paths if directory != "/")
        return [
            (worker, name)
            for worker, modules in imported.items()
            for name, (path, digest) in modules.items()
            if now[path] != digest and (now[path] or path.startswith(shared))
        ]

    async def _refresh(self, client: str, wait: float) -> None:
        """Restart the workers whose modules are outdated. The previous script gets `wait` seconds to disconnect."""
        outdated = await self._outdated()
        async for _ in polling.poll_async(wait, longest=0.05):
            if not (obstacle := self._obstacle_to_restart(client) if outdated else ""):
                break
        if obstacle:
            names = _listed(name for _, name in outdated)
            message = f"the cluster imported {names} before your last edit, and cannot load it again while {obstacle}"
            # A notebook may still work on the published data, as long as it leaves its own modules out of that.
            packages = {name.partition(".")[0] for modules in self._imported.values() for name in list(modules)}
            self._edited[client] = _Refusal(message, None if self._shared.programs.get(client) else packages)
            return
        if workers := list({worker for worker, _ in outdated} - {_SCHEDULER}):
            await self._scheduler.restart_workers(
                workers, timeout=_RESTART_TIMEOUT, on_error="return", stimulus_id=f"daskslurm-edited-{time.time()}"
            )
        if outdated:
            self.restart(self._scheduler)
        self._edited.pop(client, None)

    def _obstacle_to_restart(self, client: str) -> str:
        if self._computing - {client}:
            return "another client uses it; close that one first, or call client.restart(), which cancels its work"
        if self._scheduler.tasks:
            return "it holds published data or other tasks; release those, or call client.restart(), which drops them"
        return ""

    def restart(self, scheduler: distributed.Scheduler) -> None:
        """Have the scheduler import the user's modules afresh. Dask also calls this for `client.restart()`."""
        self._edited.clear()
        modules = self._imported.pop(_SCHEDULER, {})
        # A package with an extension module may fail if it is imported twice.
        compiled = {name.partition(".")[0] for name, (path, _) in modules.items() if not path.endswith(".py")}
        packages = modules.keys() - compiled
        for name in modules:
            if name.partition(".")[0] in packages:
                sys.modules.pop(name, None)
        importlib.invalidate_caches()

    def remove_worker(self, scheduler: distributed.Scheduler, worker: str, **kwargs: Any) -> None:
        self._imported.pop(worker, None)

    def forget(self, client: str) -> None:
        self._computing.discard(client)
        for by_client in (self._shared.programs, self._edited, self._hidden):
            by_client.pop(client, None)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(text.few(sorted(set(names)), 3))
