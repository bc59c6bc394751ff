"""The head's end of all links. It turns what they carry into events."""

import asyncio
import itertools
from collections.abc import Callable

from daskslurm.head import events
from daskslurm.head.events import Event
from daskslurm.process import uptime
from daskslurm.process.writer import STALL_TIMEOUT
from daskslurm.protocol.hellos import AgentHello, Answer, Hello, Hold, JobHello, LauncherHello, WorkerNetworkHello
from daskslurm.protocol.joining import Caller
from daskslurm.protocol.launcher import DescribeJob, HeadExiting, JobDescribed, OutputWritten
from daskslurm.protocol.link import Link
from daskslurm.protocol.message import Heartbeat, Message
from daskslurm.protocol.session import Session, longest_silence
from daskslurm.protocol.submitter import FromSubmitter
from daskslurm.slurm.job import SlurmJob

_CALL_TIMEOUT = 10.0


class Links:
    def __init__(self, run: str, node_timeout: float, post: Callable[[Event], None]) -> None:
        self.launcher: Session | None = None
        self._run = run
        self._node_timeout = node_timeout
        self._post = post
        self._agents: dict[str, Session] = {}
        self._network_links: dict[str, Session] = {}
        self._jobs: dict[str, Session] = {}
        self._cluster: Session | None = None
        self._unsent: list[Message] = []  # for the cluster
        self._requests: dict[int, Link] = {}
        self._numbers = itertools.count()
        self._questions: dict[int, asyncio.Future[SlurmJob | None]] = {}
        self._output_written: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def accept(self, link: Link) -> None:
        hello = await link.receive()
        if not isinstance(hello, Hello) or hello.run != self._run:
            link.close()
        elif isinstance(hello, AgentHello):
            await self._follow_agent(hello, link)
        elif isinstance(hello, WorkerNetworkHello):
            self._follow_network_link(hello.node, link)
        elif isinstance(hello, LauncherHello):
            await self._follow_launcher(hello, link)
        elif isinstance(hello, JobHello):
            await self._follow_job(hello, link)
        else:
            self._requests[connection := next(self._numbers)] = link
            self._post(events.Requested(connection, hello))
            link.enable_keepalive()
            await link.receive()  # The other end closes the link: at once, or for a hold, when that ends.
            link.close()
            if isinstance(hello, Hold):
                self._post(events.HoldEnded(connection))

    async def _follow_agent(self, hello: AgentHello, link: Link) -> None:
        node = hello.node
        if node in self._agents:
            self._agents[node].attach(link)
            return
        session = self._agents[node] = Session(
            link, self._node_timeout, lambda: self._post(events.AgentHeartbeat(node))
        )
        self._post(events.AgentLinked(node, hello.protocol))
        async for message in session:
            self._post(events.AgentMessage(node, message))
        self._post(events.AgentDisconnected(node))

    async def _follow_job(self, hello: JobHello, link: Link) -> None:
        run = hello.directory
        if run in self._jobs:
            self._jobs[run].attach(link)
            return
        session = self._jobs[run] = Session(
            link, self._node_timeout, lambda: self._post(events.JobMessage(run, Heartbeat()))
        )
        self._post(events.JobLinked(hello))
        async for message in session:
            self._post(events.JobMessage(run, message))
        self._post(events.JobDisconnected(run))

    async def follow_cluster(self, caller: Caller) -> events.ClusterLost:
        """Connect to the cluster that this job joins, and post its messages until the link ends."""
        try:
            link = await caller.call(_CALL_TIMEOUT)
        except ConnectionError as error:
            return events.ClusterLost(f"its head cannot be reached at {', '.join(caller.hosts)}: {error}")
        self._cluster = Session(link, self._node_timeout, lambda: self._post(events.ClusterMessage(Heartbeat())))
        self._cluster.keep_dialling(caller.call)
        for message in self._unsent:
            self._cluster.send(message)
        async for message in self._cluster:
            self._post(events.ClusterMessage(message))
        return events.ClusterLost("its head has died, or has given this job up")

    def _follow_network_link(self, node: str, link: Link) -> None:
        if node in self._network_links:
            self._network_links[node].abandon()
        heartbeat = events.AgentHeartbeat(node, on_workers_network=True)
        self._network_links[node] = Session(link, self._node_timeout, lambda: self._post(heartbeat))

    async def _follow_launcher(self, hello: LauncherHello, link: Link) -> None:
        if self.launcher:
            self.launcher.attach(link)
            return
        self.launcher = Session(link, self._node_timeout)
        self._post(events.LauncherLinked(hello.protocol))
        watching = asyncio.create_task(self._watch_launcher(self.launcher))
        async for message in self.launcher:
            if isinstance(message, OutputWritten):
                self._output_written.set_result(None)
            elif isinstance(message, FromSubmitter):
                self._post(events.SubmitterMessage(message))
            elif isinstance(message, JobDescribed):
                if message.question in self._questions:
                    self._questions[message.question].set_result(message.job)
            else:
                self._post(events.LauncherMessage(message))
        watching.cancel()
        self._post(events.LauncherDied())

    async def _watch_launcher(self, launcher: Session) -> None:
        """Give the launcher up once its connection is broken and silent. Under Ctrl-Z it is only silent."""
        while not (launcher.broken and launcher.silence > longest_silence(self._node_timeout)):
            await asyncio.sleep(launcher.interval)
        launcher.abandon()

    async def ask_launcher(self, job: str, timeout: float) -> SlurmJob | None:
        number = next(self._numbers)
        answer = self._questions[number] = asyncio.get_running_loop().create_future()
        self.tell_launcher(DescribeJob(number, job, timeout))
        await asyncio.wait([answer], timeout=timeout + 1)
        del self._questions[number]
        return answer.result() if answer.done() else None

    async def wait_for_output(self) -> None:
        """Wait until srun has written the command's output, or the launcher is no longer there to say so."""
        launcher, give_up = self.launcher, uptime.now() + STALL_TIMEOUT
        self.tell_launcher(HeadExiting())
        while launcher and not self._output_written.done() and uptime.now() < give_up:
            if launcher.ended.is_set() or launcher.silence > 2 * launcher.interval:
                return
            await asyncio.wait([self._output_written], timeout=0.1)

    def send(self, node: str, message: Message) -> None:
        if node in self._agents:
            self._agents[node].send(message)

    def tell_job(self, run: str, message: Message) -> None:
        self._jobs[run].send(message)

    async def drop_job(self, run: str) -> None:
        await self._jobs[run].close()

    def tell_cluster(self, message: Message) -> None:
        if self._cluster:
            self._cluster.send(message)
        else:
            self._unsent.append(message)

    async def close(self) -> None:
        """Close the links to the launcher and to the cluster, without waiting for a cluster that is lost."""
        sessions = [self.launcher, *(one for one in [self._cluster] if one and one.silence < 2 * one.interval)]
        await asyncio.gather(*(session.close() for session in sessions if session))

    def tell_launcher(self, message: Message) -> None:
        if self.launcher:
            self.launcher.send(message)

    def answer(self, connection: int, answer: Answer) -> None:
        self._requests.pop(connection).send(answer)
