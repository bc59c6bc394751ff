"""The launcher starts the agents, passes signals on, and gives the outcome if the head cannot."""

import asyncio
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

from daskslurm import text
from daskslurm.errors import DaskSlurmError, Status
from daskslurm.launcher import suspension
from daskslurm.launcher.srun import Srun
from daskslurm.launcher.submitter import Submitter
from daskslurm.process import signals, uptime
from daskslurm.process.background import Background, in_time
from daskslurm.process.writer import STALL_TIMEOUT
from daskslurm.protocol import joining
from daskslurm.protocol.hellos import LauncherHello
from daskslurm.protocol.launcher import (
    DescribeJob,
    Finished,
    HeadExiting,
    JobDescribed,
    LauncherSignalled,
    OutputWritten,
    Stopping,
    TasksEnded,
)
from daskslurm.protocol.message import Message
from daskslurm.protocol.session import Session, longest_silence
from daskslurm.protocol.submitter import ToSubmitter
from daskslurm.report import conclusion, deaths, job_log
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import Contact, Failure, Outcome, Phase, Request
from daskslurm.settings.options import Settings
from daskslurm.slurm import commands, job, place
from daskslurm.slurm.step import TaskEnd

# The command and the workers each get their time before the head gives its outcome.
_STOP_TIMEOUT = 25.0
# srun gets this long to end by itself. Without a head, agents first have to notice that.
_LINGER, _LINGER_WITHOUT_HEAD = 1.0, 6.0
_LINK_TIMEOUT = 2.0
_RETRY_PAUSE = 3.0
_WAIT_FOR_DETAILS = 0.3  # for another source to tell more of the same fault


class Launcher:
    def __init__(self, run: RunDirectory, request: Request, settings: Settings, key: bytes) -> None:
        self._run = run
        self._request = request
        self._settings = settings
        self._key = key
        self._background = Background(self._fail_head)
        self._outlasts_suspension = not settings.outside_slurm and not place.is_suspended_with_the_job()
        self._srun = Srun(self._tasks_ended, relays_output=not settings.outside_slurm)
        self._submitter = Submitter(run, request, self._tell)
        # This is the head's outcome, or what stands in for it unless one is found in the run directory.
        self._result: asyncio.Future[Outcome | DaskSlurmError] = asyncio.get_running_loop().create_future()
        self._from_head = False
        self._contact: Contact | None = None
        self._head: Session | None = None
        self._unsent: list[Message] = []
        self._ended: dict[str, TaskEnd] = {}
        self._stop_signal = 0
        self._has_own_python = bool(settings.python) and settings.scheduler != "here"

    @property
    def _head_name(self) -> str:
        return self._contact.node if self._contact else self._request.nodes[0]

    async def launch(self, argv: Sequence[str], environ: dict[str, str]) -> Outcome:
        signals.deliver_to(self._signalled)
        following = self._background.start(self._follow_head())
        await self._run_step(argv, environ)
        exited = self._srun.child.exited
        if not self._result.done():
            await asyncio.wait([self._result], timeout=_WAIT_FOR_DETAILS if self._head else 0)
            await self._srun.read_pending()
            self._fail_head(self._why_srun_ended(exited.result()))
        cancelling = asyncio.create_task(self._submitter.close())
        outcome = await self._outcome(self._result.result())
        if self._from_head:
            either: list[asyncio.Future[Any]] = [exited, following]
            await asyncio.wait(
                either, timeout=conclusion.CLEAN_UP_TIMEOUT + STALL_TIMEOUT, return_when=asyncio.FIRST_COMPLETED
            )
        await self._srun.end(_LINGER_WITHOUT_HEAD if self._contact and not self._from_head else _LINGER)
        await cancelling
        self._background.cancel()
        return outcome

    async def _run_step(self, argv: Sequence[str], environ: dict[str, str]) -> None:
        """Run srun until it ends or the result is known. One that found no controller has started nothing."""
        deadline = uptime.now() + commands.CONTROLLER_TIMEOUT
        while True:
            self._srun.folds_lines = self._has_own_python
            await self._srun.start(argv, environ)
            expecting = self._background.start(self._expect_head())
            either: list[asyncio.Future[Any]] = [self._srun.child.exited, self._result]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if self._result.done() or self._contact or uptime.now() > deadline:
                return
            await self._srun.read_pending()
            if not self._srun.found_no_controller:
                return
            expecting.cancel()
            await asyncio.wait([self._result], timeout=_RETRY_PAUSE)
            if self._result.done():
                return
            self._srun = Srun(self._tasks_ended, relays_output=True)

    async def _outcome(self, result: Outcome | DaskSlurmError) -> Outcome:
        record: Callable[[], Outcome]
        if isinstance(result, DaskSlurmError):
            failure = Failure(self._head_name, Phase.RUNNING if self._head else Phase.JOINING, *result.args)
            unrecorded = Outcome(result.status, result.cause, time.time(), (failure,))
            record = lambda: conclusion.in_place_of_head(self._run, self._head_name, result)  # noqa: E731
        elif self._from_head:
            return result
        else:
            unrecorded, record = result, lambda: conclusion.record(self._run, result)
        return await in_time(lambda: self._run.read(Outcome) or record(), STALL_TIMEOUT, unrecorded)

    def _set_result(self, result: Outcome | DaskSlurmError) -> None:
        if not self._result.done():
            self._srun.muted = True
            self._result.set_result(result)

    def _fail_head(self, error: DaskSlurmError) -> None:
        # An agent that is still importing dies of the signal that we got.
        self._set_result(self._as_stopped() if self._stop_signal and not self._head else error)

    def _as_stopped(self) -> Outcome:
        if self._stop_signal == signal.SIGINT:
            return Outcome(Status.INTERRUPTED, "interrupted", time.time())
        return Outcome(Status.CANCELLED, "cancelled", time.time())

    def _tell(self, message: Message) -> None:
        if self._head:
            self._head.send(message)
        else:
            self._unsent.append(message)

    async def _open_session(self, run: RunDirectory, contact: Contact, deadline: float) -> Session:
        self._contact, self._srun.folds_lines = contact, False
        caller = joining.Caller(contact.addresses, contact.port, self._key, joining.hello(LauncherHello, run))
        return await caller.open_session(self._settings.node_timeout, deadline)

    async def _follow_head(self) -> None:
        _, head = await joining.join(lambda: self._run, self._open_session)
        if isinstance(head, Outcome):
            self._set_result(head)
            return
        self._head = head
        self._background.start(self._watch_head(head))
        for message in self._unsent:
            head.send(message)
        async for message in head:
            if isinstance(message, Finished) and not self._result.done():
                self._from_head = True
                self._set_result(message.outcome)
            elif isinstance(message, Stopping):
                self._background.start(self._expect_outcome())
            elif isinstance(message, ToSubmitter):
                self._submitter.on_message(message)
            elif isinstance(message, DescribeJob):
                self._background.start(self._describe_job(message))
            elif isinstance(message, HeadExiting):
                await self._srun.written()
                head.send(OutputWritten())
        if not self._result.done():
            await asyncio.sleep(_WAIT_FOR_DETAILS)  # srun may yet say how it died.
            raise deaths.agent_ended(self._ended.get(self._head_name, TaskEnd("its link closed")), joined=True)

    async def _describe_job(self, asked: DescribeJob) -> None:
        seen = await in_time(lambda: job.try_describe(asked.job, asked.timeout), asked.timeout + 1, None)
        self._tell(JobDescribed(asked.question, seen))

    async def _wait_for_resume(self, seconds: float, still_needed: Callable[[], bool] = lambda: True) -> None:
        if self._outlasts_suspension:
            await suspension.wait_for_resume(self._request.job, seconds, still_needed)

    async def _watch_head(self, head: Session) -> None:
        limit = longest_silence(self._settings.node_timeout)
        while True:
            await asyncio.sleep(max(limit - head.silence, 0) + 0.1)
            await self._wait_for_resume(limit, lambda: head.silence >= limit)
            if head.silence >= limit:
                break
        cause = f"the head's node died or is cut off: silent for {text.duration(self._settings.node_timeout)}"
        self._fail_head(DaskSlurmError(cause, deaths.ASK_ADMINISTRATORS, Status.DIED))
        head.abandon()

    async def _expect_head(self) -> None:
        timeout = self._settings.start_timeout
        await asyncio.sleep(timeout + 1)
        await self._wait_for_resume(timeout, lambda: not self._head)
        if not self._contact:
            cause = f"no agent started within {text.duration(timeout)}"
            if self._srun.last_said:
                cause += f" ({self._srun.last_said})"
            fix = "another step may hold the job's CPUs or GPUs: end it, or pass --srun-arg=--overlap"
            raise DaskSlurmError(cause, fix, Status.NOT_READY)
        if not self._head:
            job_log.say("warning: this host cannot reach the head, so Ctrl-C will kill the cluster without a clean-up")

    async def _expect_outcome(self) -> None:
        await asyncio.sleep(_STOP_TIMEOUT + longest_silence(self._settings.node_timeout))
        await self._wait_for_resume(_STOP_TIMEOUT)
        while self._head and self._head.silence > 2 * self._head.interval:  # `_watch_head` judges a silent head.
            await asyncio.sleep(_STOP_TIMEOUT)
            await self._wait_for_resume(_STOP_TIMEOUT)
        raise DaskSlurmError("the head did not finish stopping", "look for a hung mount there", Status.DIED)

    def _signalled(self, number: int) -> None:
        self._tell(LauncherSignalled(number))
        if number in signals.STOPS:
            self._stop_signal = number
            self._srun.hurry()
            self._background.start(self._stop_unlinked())

    async def _stop_unlinked(self) -> None:
        await asyncio.sleep(_LINK_TIMEOUT)
        if not self._head:
            self._set_result(self._as_stopped())

    def _tasks_ended(self, nodes: list[str], end: TaskEnd) -> None:
        self._ended |= dict.fromkeys(nodes, end)
        self._tell(TasksEnded(tuple(nodes), end))
        if self._head_name in nodes:
            asyncio.get_running_loop().call_later(_WAIT_FOR_DETAILS, lambda: self._fail_head(self._head_ended(end)))

    def _head_ended(self, end: TaskEnd) -> DaskSlurmError:
        if self._has_own_python and not self._contact:
            return deaths.python_failed(end, self._srun.last_relayed)
        return deaths.agent_ended(end, joined=bool(self._head))

    def _why_srun_ended(self, code: int) -> DaskSlurmError:
        if self._head_name in self._ended:
            return self._head_ended(self._ended[self._head_name])
        if self._settings.outside_slurm:
            end = TaskEnd(f"Exited with exit code {code}", code) if code >= 0 else TaskEnd("Killed")
            return self._head_ended(end)
        if self._head:
            cause = f"srun {text.ending(code)}, and the agents with it"
            return DaskSlurmError(cause, "use scancel or `daskslurm down` to stop a job", Status.DIED)
        cause = f"srun could not start the agents: {self._srun.last_said or text.ending(code)}"
        return DaskSlurmError(cause, "check --srun-arg, or run `srun daskslurm up` yourself")
