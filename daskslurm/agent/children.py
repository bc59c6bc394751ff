"""An agent starts fork servers, and keeps a link to each role that they fork."""

import asyncio
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from daskslurm import codec
from daskslurm.agent.log import NodeLog
from daskslurm.process.background import Background
from daskslurm.process.child import Child
from daskslurm.protocol import roles
from daskslurm.protocol.link import Link
from daskslurm.protocol.message import Heartbeat, Message
from daskslurm.protocol.spec import RoleSpec, Spec

SERVER = "server"
_STOP_TIMEOUT = 6.0  # A nanny gives its worker 5 s.


@dataclass(frozen=True)
class HeartbeatTimeout(Message):
    """A role that asked to be watched has stopped sending heartbeats."""

    seconds: float


class Children:
    def __init__(self, log: NodeLog, background: Background, on_message: Callable[[str, Message], None]) -> None:
        self.abandoned = False
        self._log = log
        self._background = background
        self._on_message = on_message
        self._servers: list[tuple[Child, Link]] = []
        self._first_stdin: socket.socket | None = None
        self._watchers: list[asyncio.Task[None]] = []
        self._links: dict[str, Link] = {}
        self._exited: dict[str, asyncio.Event] = {}

    async def start(self, spec: Spec, wanted: dict[str, RoleSpec]) -> None:
        """Start one fork server for all the roles, in the environment of the last."""
        pairs = {role: socket.socketpair() for role in wanted}
        children = {role: replace(child, descriptor=pairs[role][1].fileno()) for role, child in wanted.items()}
        to_server, stdin = socket.socketpair()
        with stdin:
            server = await Child.start(
                [sys.executable, "-P", "-u", "-m", "daskslurm.forkserver.server"],
                stdin=stdin,
                stdout=self._log.printed,
                stderr=self._log.logged,
                env=[*wanted.values()][-1].environ,
                pass_fds=[child.descriptor for child in children.values()],
            )
        link = await Link.over(to_server)
        link.write(f"{codec.dumps(replace(spec, children=children))}\n".encode())
        self._servers.append((server, link))
        self._first_stdin = self._first_stdin or to_server
        for role, (ours, theirs) in pairs.items():
            theirs.close()
            self._links[role] = await Link.over(ours)
            self._background.start(self._listen(role))
        self._watchers.append(asyncio.create_task(self._watch(server)))

    async def _watch(self, server: Child) -> None:
        code = await server.exited
        server.signal_group(signal.SIGKILL)
        await asyncio.sleep(0.05)  # What it wrote before it died is handled first.
        self._on_message(SERVER, roles.Exited(code))

    async def _listen(self, role: str) -> None:
        link = self._links[role]
        timeout = None
        try:
            while message := await asyncio.wait_for(link.receive(), timeout):
                match message:
                    case roles.Forked():
                        self._exited[role] = asyncio.Event()
                    case roles.ExpectHeartbeats():
                        timeout = message.timeout
                    case Heartbeat():
                        pass
                    case _:
                        self._on_message(role, message)
                if isinstance(message, roles.Exited):
                    break
        except TimeoutError:
            self._on_message(role, HeartbeatTimeout(timeout or 0))
        link.close()
        self._exited.setdefault(role, asyncio.Event()).set()

    def abandon(self) -> None:
        """Ignore all further messages and exits of these processes."""
        self.abandoned = True
        self._on_message = lambda role, message: None

    def send(self, role: str, message: Message) -> None:
        if link := self._links.get(role):
            link.send(message)

    def set_command_group(self, process_group: int) -> None:
        """Have a server end this group if the agent is killed; 0 for none. It also works between fork and exec."""
        if self._first_stdin:
            with suppress(OSError):
                self._first_stdin.send(b"%d\n" % process_group, socket.MSG_NOSIGNAL)

    async def stop(self, gently: bool) -> list[str]:
        """Stop all processes. Return the roles that were asked to stop, and had to be killed."""
        killed = []
        if gently:
            for role in self._exited:
                self.send(role, roles.StopRole())
            with suppress(TimeoutError):
                async with asyncio.timeout(_STOP_TIMEOUT):
                    for exited in list(self._exited.values()):
                        await exited.wait()
            killed = [role for role, exited in self._exited.items() if not exited.is_set()]
        for server, _ in self._servers:
            if not server.exited.done():
                server.signal_group(signal.SIGKILL)
        if self._servers:
            await asyncio.wait([server.exited for server, _ in self._servers], timeout=2)
        return killed
