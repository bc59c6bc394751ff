"""The process that `daskslurm up` was typed as: starts the agents, passes signals on, and reports last."""

import asyncio
import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from daskslurm import codec, text
from daskslurm.errors import DaskSlurmError, Status
from daskslurm.link import Link
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import Contact, Outcome, Request
from daskslurm.settings.options import Settings
from daskslurm.slurm import step
from daskslurm.supervise import aftermath, joining, logs, roster, signals
from daskslurm.supervise.tasks import Background

# The command, the workers and the spill directories each get their time before the head gives its outcome.
_STOP_DEADLINE = 25.0
# Agents may still be removing spill directories. But after a lost node, srun waits for a task that never ends.
_CLEAN_UP_DEADLINE, _WITHOUT_HEAD, _LINGER = aftermath.CLEAN_UP_DEADLINE + 5, 6.0, 1.0
_LINK_DEADLINE = 2.0


class Launcher:
    def __init__(self, run: RunDirectory, request: Request, settings: Settings, key: bytes, first_node: str) -> None:
        self._run = run
        self._request = request
        self._settings = settings
        self._key = key
        self._first_node = first_node
        self._background = Background(self._blame_head)
        self._outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self._head: Link | None = None
        self._unsent: list[dict[str, object]] = []
        self._ended: dict[str, str] = {}
        self._srun_said = ""
        self._told_outcome = False
        self._stop_signal = 0
        self._partial = b""

    async def launch(self, argv: Sequence[str], environ: dict[str, str]) -> Outcome:
        signals.deliver_to(self._signalled)
        errors, sink = os.pipe()
        process = await asyncio.create_subprocess_exec(
            *argv,
            env=environ,
            stderr=sink,
            pass_fds=[errors],  # so that our death is no broken pipe to srun, which would kill every task
            start_new_session=True,  # Ctrl-C is ours: srun would answer it with a status line, or with KILL
        )
        os.close(sink)
        os.set_blocking(errors, False)
        asyncio.get_running_loop().add_reader(errors, self._relay, errors)
        exited = asyncio.ensure_future(process.wait())
        attending = self._background.start(self._attend())
        self._background.start(self._expect_head())
        either: list[asyncio.Future[Any]] = [exited, self._outcome]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not self._outcome.done():
            await asyncio.wait([self._outcome], timeout=0.3 if self._head else 0)
            self._relay(errors)
            self._step_ended(exited.result())
        outcome = self._outcome.result()
        if self._told_outcome:  # the head closes the link once all have cleaned up
            await asyncio.wait([attending], timeout=_CLEAN_UP_DEADLINE)
        headless = not self._told_outcome and self._run.read(Contact) is not None
        linger = _WITHOUT_HEAD if headless else _LINGER
        for wait, number in ((linger, signal.SIGTERM), (2, signal.SIGKILL)):
            await asyncio.wait([exited], timeout=wait)
            with suppress(ProcessLookupError):
                process.send_signal(number)
        await asyncio.wait([exited], timeout=2)
        self._relay(errors)
        self._background.cancel()
        return outcome

    def _settle(self, outcome: Outcome) -> None:
        if not self._outcome.done():
            self._outcome.set_result(outcome)

    @property
    def _head_name(self) -> str:
        contact = self._run.read(Contact)
        return contact.node if contact else self._first_node

    def _blame_head(self, error: DaskSlurmError) -> None:
        if self._stop_signal and not self._head:  # an agent that is still importing dies of the same signal
            self._settle_as_stopped()
        elif not self._outcome.done():
            self._settle(self._run.read(Outcome) or aftermath.in_place_of_head(self._run, self._head_name, error))

    def _settle_as_stopped(self) -> None:
        interrupted = self._stop_signal == signal.SIGINT
        ending = (Status.INTERRUPTED, "interrupted") if interrupted else (Status.CANCELLED, "cancelled")
        if not self._outcome.done():
            self._settle(self._run.read(Outcome) or aftermath.record(self._run, Outcome(*ending, time.time())))

    def _tell(self, kind: str, **fields: object) -> None:
        if self._head:
            self._head.send(kind, **fields)
        else:
            self._unsent.append({"kind": kind, **fields})

    async def _attend(self) -> None:
        _, reached = await joining.join(lambda: self._run, lambda: self._key, "launcher", lambda *_: None)
        if isinstance(reached, Outcome):
            self._settle(reached)
            return
        self._head = reached
        reached.keep_alive(self._settings.node_timeout)
        for message in self._unsent:
            reached.send(str(message.pop("kind")), **message)
        async for message in reached:
            if message["kind"] == "outcome":
                self._told_outcome = True
                self._settle(codec.load(Outcome, message["outcome"]))
            else:
                self._background.start(self._expect_outcome())
        if self._told_outcome:
            return
        if reached.fell_silent:
            cause = f"the head's node died or is cut off: silent for {text.duration(self._settings.node_timeout)}"
            raise DaskSlurmError(cause, "ask your administrators about this node", Status.DIED)
        await asyncio.sleep(0.3)  # srun may yet say how it died
        raise roster.task_ended(self._ended.get(self._head_name, "its link closed"), joined=True)

    async def _expect_head(self) -> None:
        await asyncio.sleep(self._settings.start_timeout + 1)
        if not self._run.read(Contact):
            cause = f"no agent started within {text.duration(self._settings.start_timeout)}"
            fix = "another step may hold the job's CPUs or GPUs: end it, or pass --srun-arg=--overlap"
            raise DaskSlurmError(cause + (f" ({self._srun_said})" * bool(self._srun_said)), fix, Status.NOT_READY)
        if not self._head:
            logs.say("warning: this host cannot reach the head, so Ctrl-C will kill the cluster without a clean-up")

    async def _expect_outcome(self) -> None:
        await asyncio.sleep(_STOP_DEADLINE)
        raise DaskSlurmError("the head did not finish stopping", "look for a hung mount there", Status.DIED)

    def _signalled(self, number: int) -> None:
        self._tell("signal", number=number)
        if number in signals.STOPS:
            self._stop_signal = number
            self._background.start(self._stop_unlinked())

    async def _stop_unlinked(self) -> None:
        await asyncio.sleep(_LINK_DEADLINE)
        if not self._head:
            self._settle_as_stopped()

    def _step_ended(self, code: int) -> None:
        if self._head_name in self._ended or self._settings.local:
            how = self._ended.get(self._head_name) or f"Exited with exit code {code}" * (code >= 0) or "Killed"
            self._blame_head(roster.task_ended(how, joined=bool(self._head)))
        elif self._head:
            cause = f"srun {text.ending(code)}, and the agents with it"
            self._blame_head(DaskSlurmError(cause, "use scancel or `daskslurm down` to stop a job", Status.DIED))
        else:
            cause = f"srun could not start the agents: {self._srun_said or text.ending(code)}"
            self._blame_head(DaskSlurmError(cause, "check --srun-arg, or run `srun daskslurm up` yourself"))

    def _relay(self, descriptor: int) -> None:
        """Pass the step's standard error on at once, but for srun's lines about ended tasks, which we explain."""
        try:
            chunk = os.read(descriptor, 2**20)
        except BlockingIOError:
            return
        if not chunk:
            asyncio.get_running_loop().remove_reader(descriptor)
        pending, self._partial = self._partial + chunk, b""
        kept = []
        for line in pending.splitlines(keepends=True):
            if chunk and line.startswith(b"srun: ") and not line.endswith(b"\n"):
                self._partial = line
            elif not (line.startswith(b"srun: ") and self._understand(line.decode(errors="replace").strip())):
                kept.append(line)
        with suppress(OSError), open(2, "wb", closefd=False) as stream:
            stream.writelines(kept)

    def _understand(self, line: str) -> bool:
        if step.NEEDLESS_REMARK in line:
            return True
        if not (ended := step.ended_tasks(line)):
            self._srun_said = line.removeprefix("srun: ")
            return self._outcome.done()
        nodes, how = ended
        self._ended |= dict.fromkeys(nodes, how)
        self._tell("ended", nodes=nodes, how=how)
        if not self._head and self._head_name in nodes:
            # Nodes that fail alike are listed in the next moment.
            asyncio.get_running_loop().call_later(0.3, self._blame_head, roster.task_ended(how, joined=False))
        return True
