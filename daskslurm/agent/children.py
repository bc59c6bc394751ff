"""An agent's fork servers, and its links to the roles that they fork."""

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
from daskslurm.protocol.message import Beat, Message
from daskslurm.runtime.spec import RoleSpec, Spec

SERVER = "server"
_STOP_DEADLINE = 4.0


@dataclass(frozen=True)
class StoodStill(Message):
    """Stands for the beats of a role that asked to be watched, and has stopped sending them."""

    seconds: float


class Children:
    def __init__(self, log: NodeLog, background: Background, heard: Callable[[str, Message], None]) -> None:
        self.disowned = False
        self._log = log
        self._background = background
        self._heard = heard
        self._servers: list[tuple[Child, Link]] = []
        self._first_orders: socket.socket | None = None
        self._watchers: list[asyncio.Task[None]] = []
        self._links: dict[str, Link] = {}
        self._exited: dict[str, asyncio.Event] = {}

    async def start(self, spec: Spec, wanted: dict[str, RoleSpec]) -> None:
        """One server for all the roles, in the environment of the last."""
        pairs = {role: socket.socketpair() for role in wanted}
        children = {role: replace(child, descriptor=pairs[role][1].fileno()) for role, child in wanted.items()}
        orders, stdin = socket.socketpair()
        with stdin:
            server = await Child.start(
                [sys.executable, "-P", "-u", "-m", "daskslurm.runtime.server"],
                stdin=stdin,
                stdout=self._log.printed,
                stderr=self._log.logged,
                env=[*wanted.values()][-1].environ,
                pass_fds=[child.descriptor for child in children.values()],
            )
        link = await Link.over(orders)
        link.write(f"{codec.dumps(replace(spec, children=children))}\n".encode())
        self._servers.append((server, link))
        self._first_orders = self._first_orders or orders
        for role, (ours, theirs) in pairs.items():
            theirs.close()
            self._links[role] = await Link.over(ours)
            self._background.start(self._listen(role))
        self._watchers.append(asyncio.create_task(self._watch(server)))

    async def _watch(self, server: Child) -> None:
        code = await server.exited
        server.signal_group(signal.SIGKILL)
        await asyncio.sleep(0.05)  # what it wrote before it died comes first
        self._heard(SERVER, roles.Exited(code))

    async def _listen(self, role: str) -> None:
        link, timeout = self._links[role], None
        try:
            while message := await asyncio.wait_for(link.receive(), timeout):
                match message:
                    case roles.Forked():
                        self._exited[role] = asyncio.Event()
                    case roles.WatchMe():
                        timeout = message.timeout
                    case Beat():
                        pass
                    case _:
                        self._heard(role, message)
                if isinstance(message, roles.Exited):
                    break
        except TimeoutError:
            self._heard(role, StoodStill(timeout or 0))
        link.close()
        self._exited.setdefault(role, asyncio.Event()).set()

    def disown(self) -> None:
        """Pass on nothing more of what they say, or of how they end."""
        self.disowned = True
        self._heard = lambda role, message: None

    def tell(self, role: str, message: Message) -> None:
        if link := self._links.get(role):
            link.send(message)

    def guard(self, process_group: int) -> None:
        """Have a server end this group if the agent is killed; 0 for none. It also works between fork and exec."""
        if self._first_orders:
            with suppress(OSError):
                self._first_orders.send(b"%d\n" % process_group, socket.MSG_NOSIGNAL)

    async def stop(self, gently: bool) -> list[str]:
        """Returns the roles that were asked to stop, and had to be killed."""
        stubborn = []
        if gently:
            for role in self._exited:
                self.tell(role, roles.StopRole())
            with suppress(TimeoutError):
                async with asyncio.timeout(_STOP_DEADLINE):
                    for exited in list(self._exited.values()):
                        await exited.wait()
            stubborn = [role for role, exited in self._exited.items() if not exited.is_set()]
        for server, _ in self._servers:
            if not server.exited.done():
                server.signal_group(signal.SIGKILL)
        if self._servers:
            await asyncio.wait([server.exited for server, _ in self._servers], timeout=2)
        return stubborn
