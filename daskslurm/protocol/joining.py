"""Finding the head through the run directory, and linking to it."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from daskslurm import polling
from daskslurm.process.background import in_thread
from daskslurm.protocol import channel, message
from daskslurm.protocol.hellos import Hello
from daskslurm.protocol.link import Link
from daskslurm.protocol.session import DIAL_TIMEOUT, Session
from daskslurm.rundir import store
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import Contact, Outcome

# Slurm uses a job id again after a reset. An outcome from long before we started is the earlier job's.
_CLOCK_SKEW = 300.0


def run_name(run: RunDirectory) -> str:
    return f"{run.job.id}/{run.path.name}"


def hello(kind: type[Hello], run: RunDirectory, **fields: Any) -> Hello:
    return kind(run=run_name(run), protocol=message.VERSION, **fields)


@dataclass(frozen=True)
class Caller:
    """How to reach one head, and what to say first."""

    hosts: Sequence[str]
    port: int
    key: bytes
    hello: Hello

    async def call(self, timeout: float = DIAL_TIMEOUT) -> Link:
        link = await channel.dial(self.hosts, self.port, self.key, timeout)
        link.send(self.hello)
        return link

    async def open_session(self, node_timeout: float, timeout: float = DIAL_TIMEOUT) -> Session:
        session = Session(await self.call(timeout), node_timeout)
        session.keep_dialling(self.call)
        return session


async def join(
    find: Callable[[], RunDirectory | None],
    open_session: Callable[[RunDirectory, Contact, float], Awaitable[Session]],
    on_problem: Callable[[RunDirectory, str], None] = lambda run, problem: None,
) -> tuple[RunDirectory, Session | Outcome]:
    """Try until linked, or until the run is seen to have ended. The caller sets the time-out."""
    began, attempt = time.time(), DIAL_TIMEOUT

    def look() -> tuple[RunDirectory, Contact | Outcome | None] | None:
        if not (run := find()):
            return None
        names = store.listing(run.path)
        outcome = run.read(Outcome) if Outcome.FILE in names else None
        if outcome and outcome.finished > began - _CLOCK_SKEW:
            return run, outcome
        return run, run.read(Contact) if Contact.FILE in names else None

    async for _ in polling.poll_async():
        try:
            seen = await in_thread(look)
        except store.StaleFileError:
            seen = None
        match seen:
            case (run, Outcome() as outcome):
                return run, outcome
            case (run, Contact() as contact):
                try:
                    return run, await open_session(run, contact, attempt)
                except ConnectionError as error:
                    where = f"{', '.join(contact.addresses)} port {contact.port}"
                    on_problem(run, f"cannot reach the head on {contact.node} ({where}): {error}")
                    attempt += 0.5  # The head may only be slow.
    raise AssertionError("polling without a time-out never ends")
