"""What one task does: be the head and an agent, or an agent alone."""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from daskslurm import text
from daskslurm.auth import channel, key
from daskslurm.errors import DaskSlurmError, Status
from daskslurm.link import Link
from daskslurm.node import facts, interfaces
from daskslurm.rundir import paths, store
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import Contact, Outcome, Request
from daskslurm.slurm.task import Task
from daskslurm.supervise import aftermath, joining, logs, report, roster, signals
from daskslurm.supervise.agent import Agent

# NFS may hide a new directory for a minute.
_NFS_MEMORY = 65.0


@dataclass(frozen=True)
class Ending:
    status: int = Status.OK
    outcome: Outcome | None = None  # if it falls to this task to report it


def _open_log(run: RunDirectory, node: str) -> logs.NodeLog:
    try:
        return logs.NodeLog(run.log(node))
    except OSError as error:
        fix = f"free some space, or set {paths.HOME_VARIABLE} to a directory that all nodes can write"
        raise DaskSlurmError(f"cannot write {text.path(run.log(node))}: {error.strerror}", fix) from None


async def lead(run: RunDirectory, request: Request, task: Task) -> Ending:
    from daskslurm.supervise.head import Head  # only the first node pays for these imports

    facts.raise_limits()
    secret = key.ensure_key(paths.home())
    agent = Agent(run, request, task, secret, _open_log(run, task.node))
    head = Head(run, request, task.node, agent)
    signals.deliver_to(head.signalled)
    local = request.settings["local"]
    server = await channel.listen("127.0.0.1" if local else "0.0.0.0", secret, head.meeting.welcome)
    port = server.sockets[0].getsockname()[1]
    # The ordinary network first: it is the one that login nodes share, and it outlives a failing fabric.
    found = sorted(interfaces.find_interfaces(), key=lambda one: (one.kind != "ethernet", one.speed))
    addresses = tuple(one.address for one in found if one.leads_out and not local) or ("127.0.0.1",)
    contact = Contact(task.node, addresses, port)
    run.write(contact)
    own_link = await joining.call(run, ["127.0.0.1"], port, secret, "agent", 30, node=task.node)
    serving = asyncio.create_task(agent.serve(own_link, contact))
    outcome = await head.conduct()
    with suppress(DaskSlurmError):  # on a full disk, the launcher still gets it over its link
        run.write(outcome)
    if launcher := head.launcher:
        launcher.send("outcome", outcome=outcome)
    await head.meeting.until_cleaned_up(aftermath.CLEAN_UP_DEADLINE)
    await asyncio.wait([serving], timeout=1)
    if launcher:
        await launcher.flush_and_close()
    server.close()
    if request.launcher and (launcher or not head.launcher_died):
        return Ending()
    return Ending(outcome.status, outcome)


async def follow(find: Callable[[], RunDirectory | None], task: Task, timeout: float) -> Ending:
    facts.raise_limits()
    joiner = asyncio.current_task()
    assert joiner is not None
    agent: Agent | None = None

    def signalled(number: int) -> None:
        if agent:
            agent.signalled(number)
        elif number in signals.STOPS:
            joiner.cancel()

    signals.deliver_to(signalled)
    try:
        run, reached = await _join(find, task.node, timeout)
    except asyncio.CancelledError:
        return Ending()
    if isinstance(reached, Outcome):
        root = report.rank(reached.failures)[0] if reached.failures else None
        if root and task.node not in root.hosts:
            logs.write(f"{task.node}: stopping: {report.pointer(root)}")
        return Ending()
    request, contact = run.read(Request), run.read(Contact)
    assert request and contact
    try:
        log = _open_log(run, task.node)
    except DaskSlurmError as error:
        reached.send("failed", cause=error.cause, fix=error.fix, status=error.status, code=0, tail=())
        await reached.flush_and_close()
        return Ending()
    agent = Agent(run, request, task, key.read_key(paths.home()), log)
    if await agent.serve(reached, contact):
        return Ending()
    logs.write(f"{task.node}: stopping: lost the head on {contact.node}; see its log")
    reporter = next(name for name in request.nodes if name != contact.node)
    if request.launcher or reached.fell_silent or task.node != reporter:
        return Ending(Status.OK if request.launcher else Status.DIED)
    died = DaskSlurmError(
        "the head's agent died, or its node did", "ask your administrators about this node", Status.DIED
    )
    return Ending(Status.DIED, aftermath.in_place_of_head(run, contact.node, died))


async def _join(
    find: Callable[[], RunDirectory | None], node: str, timeout: float
) -> tuple[RunDirectory, Link | Outcome]:
    problems: list[str] = []

    def note(run: RunDirectory, problem: str) -> None:
        if problem not in problems:
            problems.append(problem)
            _open_log(run, node).note(problem)  # the head takes the log as a sign of life

    def secret() -> bytes:
        store.listing(key.key_path(paths.home()).parent)
        return key.read_key(paths.home())

    try:
        # The head's own deadline comes first, and it can say more.
        async with asyncio.timeout(timeout + 2):
            return await joining.join(find, secret, "agent", note, node=node)
    except TimeoutError:
        fix = f"see the first node's error, and check that all nodes see {text.path(paths.home())}"
        cause = problems[-1] if problems else f"no head appeared within {text.duration(timeout)}"
        raise DaskSlurmError(cause, fix, Status.NOT_READY) from None


async def under_launcher(run: RunDirectory, task: Task, timeout: float) -> Ending:
    give_up = time.monotonic() + min(timeout * 0.9, _NFS_MEMORY)
    for pause in store.pauses():
        if request := run.read(Request):
            break
        if time.monotonic() > give_up:
            raise DaskSlurmError(f"cannot see {text.path(run.path)}", status=roster.NO_RUN_DIRECTORY)
        await asyncio.sleep(pause)
    assert request is not None
    with suppress(OSError):  # srun has already warned of a directory that this node lacks
        os.chdir(request.directory)
    return await (lead(run, request, task) if task.node_id == 0 else follow(lambda: run, task, timeout))
