"""The head's end of all links. It turns what they carry into events."""

import asyncio
import itertools
from collections.abc import Callable

from daskslurm.head import events
from daskslurm.head.events import Event
from daskslurm.process import uptime
from daskslurm.process.writer import STALL_DEADLINE
from daskslurm.protocol.hellos import AgentHello, Answer, Hello, JobHello, LauncherHello, PulseHello
from daskslurm.protocol.joining import Caller
from daskslurm.protocol.launcher import JobViewed, Leaving, OutputWritten, ViewJob
from daskslurm.protocol.link import Link
from daskslurm.protocol.message import Beat, Message
from daskslurm.protocol.session import Session, longest_silence
from daskslurm.protocol.submitter import FromSubmitter
from daskslurm.slurm.job import JobView

_CALL_DEADLINE = 10.0


class Links:
    def __init__(self, run: str, node_timeout: float, post: Callable[[Event], None]) -> None:
        self.launcher: Session | None = None
        self._run = run
        self._node_timeout = node_timeout
        self._post = post
        self._agents: dict[str, Session] = {}
        self._pulses: dict[str, Session] = {}
        self._jobs: dict[str, Session] = {}
        self._cluster: Session | None = None
        self._unsent: list[Message] = []  # for the cluster
        self._visitors: dict[int, Link] = {}
        self._numbers = itertools.count()
        self._questions: dict[int, asyncio.Future[JobView | None]] = {}
        self._output_written: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def welcome(self, link: Link) -> None:
        hello = await link.receive()
        if not isinstance(hello, Hello) or hello.run != self._run:
            link.close()
        elif isinstance(hello, AgentHello):
            await self._hear_agent(hello, link)
        elif isinstance(hello, PulseHello):
            self._feel_pulse(hello.node, link)
        elif isinstance(hello, LauncherHello):
            await self._hear_launcher(hello, link)
        elif isinstance(hello, JobHello):
            await self._hear_job(hello, link)
        else:
            self._visitors[visitor := next(self._numbers)] = link
            self._post(events.Visited(visitor, hello))

    async def _hear_agent(self, hello: AgentHello, link: Link) -> None:
        node = hello.node
        if node in self._agents:
            self._agents[node].attach(link)
            return
        session = self._agents[node] = Session(link, self._node_timeout, lambda: self._post(events.AgentBeat(node)))
        self._post(events.AgentLinked(node, hello.protocol))
        async for message in session:
            self._post(events.AgentSaid(node, message))
        self._post(events.AgentHungUp(node))

    async def _hear_job(self, hello: JobHello, link: Link) -> None:
        run = hello.directory
        if run in self._jobs:
            self._jobs[run].attach(link)
            return
        session = self._jobs[run] = Session(link, self._node_timeout, lambda: self._post(events.JobSaid(run, Beat())))
        self._post(events.JobLinked(hello))
        async for message in session:
            self._post(events.JobSaid(run, message))
        self._post(events.JobHungUp(run))

    async def hear_cluster(self, caller: Caller) -> events.ClusterLost:
        """In a job that joins. Returns when the link ends."""
        try:
            link = await caller.call(_CALL_DEADLINE)
        except ConnectionError as error:
            return events.ClusterLost(f"its head cannot be reached at {', '.join(caller.hosts)}: {error}")
        self._cluster = Session(link, self._node_timeout, lambda: self._post(events.ClusterSaid(Beat())))
        self._cluster.keep_dialling(caller.call)
        for message in self._unsent:
            self._cluster.send(message)
        async for message in self._cluster:
            self._post(events.ClusterSaid(message))
        return events.ClusterLost("its head has died, or has given this job up")

    def _feel_pulse(self, node: str, link: Link) -> None:
        if node in self._pulses:
            self._pulses[node].abandon()
        beat = events.AgentBeat(node, on_workers_network=True)
        self._pulses[node] = Session(link, self._node_timeout, lambda: self._post(beat))

    async def _hear_launcher(self, hello: LauncherHello, link: Link) -> None:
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
                self._post(events.SubmitterSaid(message))
            elif isinstance(message, JobViewed):
                if message.question in self._questions:
                    self._questions[message.question].set_result(message.view)
            else:
                self._post(events.LauncherSaid(message))
        watching.cancel()
        self._post(events.LauncherDied())

    async def _watch_launcher(self, launcher: Session) -> None:
        """It may be stopped with Ctrl-Z, so its silence alone means nothing. But its connection then stays whole."""
        while not (launcher.broken and launcher.silence > longest_silence(self._node_timeout)):
            await asyncio.sleep(launcher.interval)
        launcher.abandon()

    async def ask_launcher(self, job: str, deadline: float) -> JobView | None:
        number = next(self._numbers)
        answer = self._questions[number] = asyncio.get_running_loop().create_future()
        self.tell_launcher(ViewJob(number, job, deadline))
        await asyncio.wait([answer], timeout=deadline + 1)
        del self._questions[number]
        return answer.result() if answer.done() else None

    async def wait_for_output(self) -> None:
        """Until srun has written the command's output, or the launcher is no longer there to say so."""
        launcher, give_up = self.launcher, uptime.now() + STALL_DEADLINE
        self.tell_launcher(Leaving())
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
        """A cluster that is lost is not waited for."""
        sessions = [self.launcher, *(one for one in [self._cluster] if one and one.silence < 2 * one.interval)]
        await asyncio.gather(*(session.close() for session in sessions if session))

    def tell_launcher(self, message: Message) -> None:
        if self.launcher:
            self.launcher.send(message)

    def answer(self, visitor: int, answer: Answer) -> None:
        link = self._visitors.pop(visitor)
        link.send(answer)
        link.close()
