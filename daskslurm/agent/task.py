"""What one of srun's tasks does: be the head and an agent, or an agent alone."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from daskslurm import text
from daskslurm.agent.agent import Agent, Parting
from daskslurm.agent.log import NodeLog
from daskslurm.auth import key
from daskslurm.errors import DaskSlurmError, Status
from daskslurm.node import facts
from daskslurm.process import signals, uptime
from daskslurm.process.background import in_thread, in_time
from daskslurm.process.writer import STALL_DEADLINE, Writer
from daskslurm.protocol import joining
from daskslurm.protocol.agent import NodeFailed
from daskslurm.protocol.hellos import AgentHello
from daskslurm.protocol.session import Session
from daskslurm.report import conclusion, deaths, failures, job_log
from daskslurm.rundir import log_format, paths, store
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import Contact, Outcome, Request
from daskslurm.slurm.task import Task

# NFS may hide a new directory for a minute.
_NFS_MEMORY = 65.0
_OWN_LINK_DEADLINE = 30.0


@dataclass(frozen=True)
class TaskResult:
    status: int = Status.OK
    outcome: Outcome | None = None  # if it falls to this task to report it


async def lead(run: RunDirectory, request: Request, task: Task) -> TaskResult:
    from daskslurm.head.loop import Head  # only the first node pays for these imports

    facts.raise_limits()
    secret, log = key.ensure_key(paths.home()), NodeLog(run.log(task.node))
    agent = Agent(run, request, task, secret, log)
    head = Head(run, request, task.node, agent.guard, agent.oom_kills)
    signals.deliver_to(head.signalled)
    contact = await head.listen(secret)
    caller = joining.Caller(["127.0.0.1"], contact.port, secret, joining.hello(AgentHello, run, node=task.node))
    session = await caller.open_session(request.settings["node_timeout"], _OWN_LINK_DEADLINE)
    serving = asyncio.create_task(agent.serve(session, contact))
    outcome = await head.run()
    await asyncio.wait([serving], timeout=1)
    await log.flushed(STALL_DEADLINE)
    await job_log.writer.flushed(STALL_DEADLINE)
    await head.wait_for_output()
    launcher_reports = request.launcher and not head.launcher_died
    await head.close()
    return TaskResult() if launcher_reports else TaskResult(outcome.status, outcome)


async def follow(find: Callable[[], RunDirectory | None], task: Task, timeout: float) -> TaskResult:
    facts.raise_limits()
    joiner, follower = _Joiner(task.node), asyncio.current_task()
    assert follower is not None
    agent: Agent | None = None

    def signalled(number: int) -> None:
        if agent:
            agent.signalled(number)
        elif number in signals.STOPS:
            follower.cancel()

    signals.deliver_to(signalled)
    try:
        run, reached = await joiner.join(find, timeout)
        if isinstance(reached, Outcome):
            root = failures.rank(reached.failures)[0] if reached.failures else None
            if root and task.node not in root.hosts:
                job_log.write(f"{task.node}: stopping: {failures.pointer(root)}")
            return TaskResult()
        if not (log := await _open_log(run, task.node, reached)):
            return TaskResult()
    except asyncio.CancelledError:
        return TaskResult()
    agent = Agent(run, joiner.request, task, joiner.key, log)
    parting = await agent.serve(reached, joiner.contact)
    if parting is Parting.TOLD:
        return TaskResult()
    return await in_time(lambda: _without_head(run, joiner, parting), STALL_DEADLINE, TaskResult(Status.DIED))


async def _open_log(run: RunDirectory, node: str, head: Session) -> NodeLog | None:
    try:
        return await in_thread(lambda: NodeLog(run.log(node)))
    except DaskSlurmError as error:
        head.send(NodeFailed(error.cause, error.fix, error.status))
        await head.close()
        return None


class _Joiner:
    """Links an agent to the head, and keeps what it has read on the way."""

    request: Request
    contact: Contact
    key: bytes

    def __init__(self, node: str) -> None:
        self.node = node
        self._problems: list[str] = []
        self._writer = Writer()

    async def join(
        self, find: Callable[[], RunDirectory | None], timeout: float
    ) -> tuple[RunDirectory, Session | Outcome]:
        try:
            # The head's own deadline comes first, and it can say more.
            async with asyncio.timeout(timeout + 2):
                return await joining.join(find, self._open_session, self._note)
        except TimeoutError:
            fix = f"see the first node's error, and check that all nodes see {text.path(paths.home())}"
            cause = self._problems[-1] if self._problems else f"no head appeared within {text.duration(timeout)}"
            raise DaskSlurmError(cause, fix, Status.NOT_READY) from None

    async def _open_session(self, run: RunDirectory, contact: Contact, deadline: float) -> Session:
        def read() -> tuple[Request | None, bytes]:
            store.listing(key.key_path(paths.home()).parent)
            return run.read(Request), key.read_key(paths.home())

        request, self.key = await in_thread(read)
        if not request:
            raise ConnectionError("its request cannot be read yet")
        self.request, self.contact = request, contact
        hello = joining.hello(AgentHello, run, node=self.node)
        caller = joining.Caller(contact.addresses, contact.port, self.key, hello)
        return await caller.open_session(request.settings["node_timeout"], deadline)

    def _note(self, run: RunDirectory, problem: str) -> None:
        """The head takes the log as a sign of life."""

        def write() -> None:
            with suppress(OSError), open(os.open(run.log(self.node), os.O_WRONLY | os.O_CREAT, 0o600), "ab") as file:
                file.write(log_format.line(problem))

        if problem not in self._problems:
            self._problems.append(problem)
            self._writer.put(write)


def _without_head(run: RunDirectory, joiner: _Joiner, parting: Parting) -> TaskResult:
    head, request = joiner.contact.node, joiner.request
    if run.read(Outcome):  # the run has ended while this node was out of reach
        return TaskResult()
    job_log.write(f"{joiner.node}: stopping: lost the head on {head}; see its log")
    if request.launcher:
        return TaskResult()
    # If it is silent, this may be the node that is cut off.
    if parting is Parting.HEAD_SILENT or joiner.node != next(name for name in request.nodes if name != head):
        return TaskResult(Status.DIED)
    died = DaskSlurmError("the head's agent died, or its node did", deaths.ASK_ADMINISTRATORS, Status.DIED)
    return TaskResult(Status.DIED, conclusion.in_place_of_head(run, head, died))


async def under_launcher(run: RunDirectory, task: Task, timeout: float) -> TaskResult:
    give_up = uptime.now() + min(timeout * 0.9, _NFS_MEMORY)
    for pause in store.pauses():
        if request := run.read(Request):
            break
        if uptime.now() > give_up:
            raise DaskSlurmError(f"cannot see {text.path(run.path)}", status=deaths.NO_RUN_DIRECTORY)
        await asyncio.sleep(pause)
    assert request is not None
    with suppress(OSError):  # srun has already warned of a directory that this node lacks
        os.chdir(request.directory)
    return await (lead(run, request, task) if task.node_id == 0 else follow(lambda: run, task, timeout))
