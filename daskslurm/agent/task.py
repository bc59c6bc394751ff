"""Each of srun's tasks runs an agent, and the first also runs the head."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from daskslurm import polling, text
from daskslurm.agent.agent import Agent, StopReason
from daskslurm.agent.log import NodeLog
from daskslurm.auth import key
from daskslurm.errors import DaskSlurmError, Status
from daskslurm.node import facts
from daskslurm.process import signals
from daskslurm.process.background import in_thread, in_time
from daskslurm.process.writer import STALL_TIMEOUT, Writer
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
_NFS_CACHE_TIMEOUT = 65.0
_OWN_LINK_TIMEOUT = 30.0


@dataclass(frozen=True)
class TaskResult:
    status: int = Status.OK
    outcome: Outcome | None = None  # It is set if this task has to report it.


async def run_head_and_agent(run: RunDirectory, request: Request, task: Task) -> TaskResult:
    from daskslurm.head.loop import Head  # Only the first node pays for these imports.

    facts.raise_limits()
    secret = key.ensure_key(paths.home())
    log = NodeLog(run.log(task.node))
    agent = Agent(run, request, task, secret, log)
    head = Head(run, request, task.node, agent.set_command_group, agent.oom_kills)
    signals.deliver_to(head.signalled)
    contact = await head.listen(secret)
    caller = joining.Caller(["127.0.0.1"], contact.port, secret, joining.hello(AgentHello, run, node=task.node))
    session = await caller.open_session(request.settings["node_timeout"], _OWN_LINK_TIMEOUT)
    serving = asyncio.create_task(agent.serve(session, contact))
    outcome = await head.run()
    await asyncio.wait([serving], timeout=1)
    await log.flushed(STALL_TIMEOUT)
    await job_log.writer.flushed(STALL_TIMEOUT)
    await head.wait_for_output()
    launcher_reports = request.launcher and not head.launcher_died
    await head.close()
    return TaskResult() if launcher_reports else TaskResult(outcome.status, outcome)


async def run_agent(find: Callable[[], RunDirectory | None], task: Task, timeout: float) -> TaskResult:
    facts.raise_limits()
    connector = _HeadConnector(task.node)
    follower = asyncio.current_task()
    assert follower is not None
    agent: Agent | None = None

    def signalled(number: int) -> None:
        if agent:
            agent.signalled(number)
        elif number in signals.STOPS:
            follower.cancel()

    signals.deliver_to(signalled)
    try:
        run, reached = await connector.join(find, timeout)
        if isinstance(reached, Outcome):
            root = failures.rank(reached.failures)[0] if reached.failures else None
            if root and task.node not in root.hosts:
                job_log.write(f"{task.node}: stopping: {failures.short_notice(root)}")
            return TaskResult()
        if not (log := await _open_log(run, task.node, reached)):
            return TaskResult()
    except asyncio.CancelledError:
        return TaskResult()
    agent = Agent(run, connector.request, task, connector.key, log)
    reason = await agent.serve(reached, connector.contact)
    if reason is StopReason.REQUESTED:
        return TaskResult()
    return await in_time(lambda: _without_head(run, connector, reason), STALL_TIMEOUT, TaskResult(Status.DIED))


async def _open_log(run: RunDirectory, node: str, head: Session) -> NodeLog | None:
    try:
        return await in_thread(lambda: NodeLog(run.log(node)))
    except DaskSlurmError as error:
        head.send(NodeFailed(error.cause, error.fix, error.status))
        await head.close()
        return None


class _HeadConnector:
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
            # The head's own time-out comes first, and it can say more.
            async with asyncio.timeout(timeout + 2):
                return await joining.join(find, self._open_session, self._note)
        except TimeoutError:
            fix = f"see the first node's error, and check that all nodes see {text.path(paths.home())}"
            cause = self._problems[-1] if self._problems else f"no head appeared within {text.duration(timeout)}"
            raise DaskSlurmError(cause, fix, Status.NOT_READY) from None

    async def _open_session(self, run: RunDirectory, contact: Contact, timeout: float) -> Session:
        def read() -> tuple[Request | None, bytes]:
            store.listing(key.key_path(paths.home()).parent)
            return run.read(Request), key.read_key(paths.home())

        request, self.key = await in_thread(read)
        if not request:
            raise ConnectionError("its request cannot be read yet")
        self.request = request
        self.contact = contact
        hello = joining.hello(AgentHello, run, node=self.node)
        caller = joining.Caller(contact.addresses, contact.port, self.key, hello)
        return await caller.open_session(request.settings["node_timeout"], timeout)

    def _note(self, run: RunDirectory, problem: str) -> None:
        """Write a problem to the node's log, which shows the head that this agent is alive."""

        def write() -> None:
            with suppress(OSError), open(os.open(run.log(self.node), os.O_WRONLY | os.O_CREAT, 0o600), "ab") as file:
                file.write(log_format.line(problem))

        if problem not in self._problems:
            self._problems.append(problem)
            self._writer.put(write)


def _without_head(run: RunDirectory, connector: _HeadConnector, reason: StopReason) -> TaskResult:
    head = connector.contact.node
    request = connector.request
    if run.read(Outcome):  # The run has ended while this node was out of reach.
        return TaskResult()
    job_log.write(f"{connector.node}: stopping: lost the head on {head}; see its log")
    if request.launcher:
        return TaskResult()
    # If the head is only silent, this may be the node that is cut off.
    if reason is StopReason.HEAD_SILENT or connector.node != next(name for name in request.nodes if name != head):
        return TaskResult(Status.DIED)
    died = DaskSlurmError("the head's agent died, or its node did", deaths.ASK_ADMINISTRATORS, Status.DIED)
    return TaskResult(Status.DIED, conclusion.in_place_of_head(run, head, died))


async def under_launcher(run: RunDirectory, task: Task, timeout: float) -> TaskResult:
    async for _ in polling.poll_async(min(timeout * 0.9, _NFS_CACHE_TIMEOUT)):
        if request := run.read(Request):
            break
    else:
        raise DaskSlurmError(f"cannot see {text.path(run.path)}", status=deaths.NO_RUN_DIRECTORY)
    with suppress(OSError):  # srun has already warned of a directory that this node lacks.
        os.chdir(request.directory)
    return await (
        run_head_and_agent(run, request, task) if task.node_id == 0 else run_agent(lambda: run, task, timeout)
    )
