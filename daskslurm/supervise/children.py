"""An agent's fork servers, and its links to what they fork."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from daskslurm import codec
from daskslurm.link import Link, Message
from daskslurm.runtime.spec import Child, Spec
from daskslurm.supervise.tasks import Background

SERVER = "server"
_STOP_DEADLINE = 4.0


class Children:
    def __init__(self, log: int, background: Background, heard: Callable[[str, Message], None]) -> None:
        self.disowned = False
        self._log = log
        self._background = background
        self._heard = heard
        self._servers: list[asyncio.subprocess.Process] = []
        self._watchers: list[asyncio.Task[None]] = []
        self._links: dict[str, Link] = {}
        self._exited: dict[str, asyncio.Event] = {}

    async def start(self, spec: Spec, roles: dict[str, Child]) -> None:
        """One server for all of `roles`, in the environment of the last."""
        pairs = {role: socket.socketpair() for role in roles}
        children = {role: replace(child, descriptor=pairs[role][1].fileno()) for role, child in roles.items()}
        server = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-u", "-m", "daskslurm.runtime.server"),
            stdin=asyncio.subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            env=[*roles.values()][-1].environ,
            pass_fds=[child.descriptor for child in children.values()],
            start_new_session=True,  # a process group of its own, which can be ended as a whole
        )
        self._servers.append(server)
        self._watchers.append(asyncio.create_task(self._watch(server)))
        _write(server, codec.dumps(replace(spec, children=children)))
        for role, (ours, theirs) in pairs.items():
            theirs.close()
            self._links[role] = await Link.over(ours)
            self._background.start(self._listen(role))

    async def _watch(self, server: asyncio.subprocess.Process) -> None:
        code = await server.wait()
        _kill_group(server.pid)
        await asyncio.sleep(0)  # what it wrote before it died comes first
        self._heard(SERVER, {"kind": "exited", "code": code})

    async def _listen(self, role: str) -> None:
        link, timeout = self._links[role], 0.0
        async for message in link:
            if message["kind"] == "forked":
                self._exited[role] = asyncio.Event()
            elif message["kind"] == "beating":
                link.keep_alive(timeout := message["timeout"])
            else:
                self._heard(role, message)
            if message["kind"] == "exited":
                link.close()
                break
        if link.fell_silent:
            self._heard(role, {"kind": "silent", "timeout": timeout})
        self._exited.setdefault(role, asyncio.Event()).set()

    def disown(self) -> None:
        """Pass on nothing more of what they say, or of how they end."""
        self.disowned = True
        self._heard = lambda role, message: None

    def tell(self, role: str, message: Message) -> None:
        if link := self._links.get(role):
            link.send(**message)

    def guard(self, process_group: int) -> None:
        """Have a server end this group if the agent is killed; 0 for none."""
        for server in self._servers[:1]:
            _write(server, str(process_group))

    async def stop(self, gently: bool) -> list[str]:
        """Returns the roles that were asked to stop, and had to be killed."""
        stubborn = []
        if gently:
            for role in self._exited:
                self.tell(role, {"kind": "stop"})
            with suppress(TimeoutError):
                async with asyncio.timeout(_STOP_DEADLINE):
                    for exited in list(self._exited.values()):
                        await exited.wait()
            stubborn = [role for role, exited in self._exited.items() if not exited.is_set()]
        for server in self._servers:
            if server.returncode is None:
                _kill_group(server.pid)
        if self._watchers:
            await asyncio.wait(self._watchers, timeout=2)
        return stubborn


def _write(server: asyncio.subprocess.Process, line: str) -> None:
    if server.stdin and not server.stdin.is_closing():
        server.stdin.write(f"{line}\n".encode())


def _kill_group(leader: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)
