"""The head's loop: take an event, let `step` decide, and carry out the actions. Their results are further events."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path

from daskslurm import codec, polling
from daskslurm.head import actions, events, step
from daskslurm.head.actions import Action
from daskslurm.head.command import Command
from daskslurm.head.events import Event
from daskslurm.head.files import Files, local_ending_flag
from daskslurm.head.links import Links
from daskslurm.head.state import initial_state
from daskslurm.launcher.submitter import Submitter
from daskslurm.node import interfaces
from daskslurm.node.cgroup import OomKills
from daskslurm.process import environment, uptime
from daskslurm.process.background import Background, in_thread, in_time, internal_error
from daskslurm.process.optional import optional, optionally
from daskslurm.protocol import channel, joining
from daskslurm.protocol.hellos import JobHello
from daskslurm.protocol.launcher import Finished
from daskslurm.protocol.submitter import ToSubmitter
from daskslurm.report import dashboard, job_log, tails
from daskslurm.rundir import paths
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import Contact, Outcome, Request
from daskslurm.settings import groups
from daskslurm.settings.options import Settings
from daskslurm.slurm import job, nodes, task

# Slurm may take this long to answer. After SIGTERM, that leaves time to stop within its default KillWait of 30 s.
_SLURM_TIMEOUT = 8.0
# This bounds waits for what is optional: a lost node's last lines, and our lines ahead of the command's.
_SHORT_WAIT = 2.0
_MEASURE_EVERY = 5.0


def _warn(line: str) -> None:
    job_log.say(f"warning: {line}")


class Head:
    def __init__(
        self,
        run: RunDirectory,
        request: Request,
        node: str,
        set_command_group: Callable[[int], None],
        oom_kills: OomKills,
    ) -> None:
        self._run = run
        self._request = request
        self._settings = settings = codec.load(Settings, request.settings)
        self._oom_kills = oom_kills
        token = "" if settings.security == "none" else secrets.token_urlsafe(24)
        self._state = initial_state(request, settings, node, token, time.time())
        self._began, self._paused = uptime.now(), uptime.paused()
        self._links = Links(joining.run_name(run), settings.node_timeout, self.post)
        self._files = Files(run)
        self._launcher_submits: bool | None = None
        self._command = Command(set_command_group)
        self._background = Background(lambda error: self.post(events.HeadFailed(error)))
        self._outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self._exit: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._submitter = Submitter(run, request, lambda message: self.post(events.SubmitterMessage(message)))
        self._server: asyncio.Server
        self._key = b""

    @property
    def launcher_died(self) -> bool:
        return bool(self._links.launcher and self._links.launcher.ended.is_set())

    async def listen(self, key: bytes) -> Contact:
        local, self._key = self._settings.local, key
        self._server = await channel.listen("127.0.0.1" if local else "0.0.0.0", key, self._links.accept)
        # The ordinary network comes first, since login nodes share it and it outlives a failing fabric.
        found = sorted(interfaces.find_interfaces(), key=lambda one: (one.kind != "ethernet", one.speed))
        addresses = tuple(one.address for one in found if one.leads_out and not local) or ("127.0.0.1",)
        contact = Contact(self._state.head, addresses, self._server.sockets[0].getsockname()[1], task.step_id())
        await in_thread(lambda: self._run.write(contact))
        return contact

    async def run(self) -> Outcome:
        """Run until the nodes have cleaned up and the records are written."""
        self.post(events.Began())
        while not self._exit.done():
            self.post(events.Tick())
            await asyncio.wait([self._exit], timeout=step.next_tick(self._state))
        self._exit.result()
        outcome = await self._outcome
        await self._files.flushed()
        return outcome

    async def wait_for_output(self) -> None:
        await self._links.wait_for_output()

    async def close(self) -> None:
        self._background.cancel()
        await asyncio.gather(self._submitter.close(), self._links.close())
        self._server.close()

    def signalled(self, number: int) -> None:
        self.post(events.Signalled(number))

    def post(self, event: Event) -> None:
        if (paused := uptime.paused()) > self._paused:
            self._paused = paused
            self.post(events.Resumed())
        try:
            for action in step.on_event(self._state, event, uptime.now() - self._began):
                self._carry_out(action)
        except Exception as error:  # The state may be half changed, so it cannot be trusted to stop the cluster.
            if not self._exit.done():
                self._exit.set_exception(internal_error(error))

    def _start(self, work: Awaitable[Event]) -> None:
        async def report() -> None:
            self.post(await work)

        self._background.start(report())

    def _carry_out(self, action: Action) -> None:
        """Start the action. This never waits, and posts no event before it has returned."""
        match action:
            case actions.Send(node, message):
                self._links.send(node, message)
            case actions.TellLauncher(message):
                self._links.tell_launcher(message)
            case actions.TellSubmitter(message):
                self._tell_submitter(message)
            case actions.TellJob(run, message):
                self._links.tell_job(run, message)
            case actions.DropLink(run):
                self._background.start(self._links.drop_job(run))
            case actions.CallCluster():
                self._start(self._links.follow_cluster(self._cluster_caller()))
            case actions.TellCluster(message):
                self._links.tell_cluster(message)
            case actions.AnswerRequest(connection, answer):
                self._links.answer(connection, answer)
            case actions.Say(lines):
                job_log.say(*lines)
            case actions.Store(record):
                self._files.store(record)
            case actions.StoreJournal():
                self._files.store_journal(action)
            case actions.Withdraw(ready):
                self._files.withdraw(ready)
            case actions.SetEnding(value, spill):
                self._files.set_ending(value, spill)
            case actions.Prepare():
                self._start(self._files.prepare(self._request, self._settings))
            case actions.ListLogs():
                self._start(self._files.list_logs())
            case actions.Publish():
                self._start(self._files.publish(action))
            case actions.FindUnmanaged(names):
                self._start(in_thread(lambda: self._find_unmanaged(names)))
            case actions.AskSlurm():
                self._start(self._ask_slurm(action))
            case actions.AskAboutCluster():
                self._start(self._ask_about_cluster())
            case actions.RunCommand():
                self._start(self._run_command(action))
            case actions.StartCommandEarly(command, statements):
                starting = self._command.start_early(self._request.command, self._environ(command), statements)
                self._background.start(optionally("starting the command early", _warn, starting))
            case actions.SignalCommand(number):
                self._background.start(self._command.pass_on(number))
            case actions.StopCommand():
                self._start(self._stop_command())
            case actions.Finish():
                self._background.start(self._finish(action))
            case actions.Exit():
                self._exit.set_result(None)

    def _tell_submitter(self, message: ToSubmitter) -> None:
        """Send every message to the process that took the first, while it lives, since only it knows the jobs."""
        if self._launcher_submits is None:
            self._launcher_submits = bool(self._links.launcher)
        if self._launcher_submits and not self.launcher_died:
            self._links.tell_launcher(message)
        else:
            self._submitter.on_message(message)

    def _cluster_caller(self) -> joining.Caller:
        request, joins = self._request, self._request.joins
        assert joins
        hello = joining.hello(
            JobHello,
            RunDirectory(Path(joins.run)),
            job=request.job,
            cluster=self._run.job.cluster,
            directory=str(self._run.path),
            hosts=request.nodes,
            group=request.group,
            resources=groups.resources(request.group, self._settings),
            order=joins.order,
        )
        return joining.Caller(joins.contact.addresses, joins.contact.port, self._key, hello)

    async def _ask_slurm(self, action: actions.AskSlurm) -> events.SlurmAnswered:
        seen = await self._describe(self._request.job) if self._state.limit else None
        return events.SlurmAnswered(seen, action.about_sigterm)

    async def _ask_about_cluster(self) -> events.ClusterDescribed:
        assert self._request.joins
        first = RunDirectory(Path(self._request.joins.run)).job
        return events.ClusterDescribed(None if first.is_local else await self._describe(first.full_id))

    async def _describe(self, job_id: str) -> job.SlurmJob | None:
        with optional("asking Slurm about a job", _warn):
            if self._settings.python:  # A container may have no Slurm commands.
                return await self._links.ask_launcher(job_id, _SLURM_TIMEOUT)
            return await in_time(lambda: job.try_describe(job_id, _SLURM_TIMEOUT), _SLURM_TIMEOUT + 1, None)
        return None

    def _find_unmanaged(self, names: tuple[str, ...]) -> events.UnmanagedFound:
        known = (
            self._request.nodes_without_gpus if self._request.launcher else nodes.without_gpus(nodes.describe(names))
        )
        return events.UnmanagedFound(frozenset(known))

    def _environ(self, action: actions.RunCommand) -> dict[str, str]:
        link = dashboard.link(action.ready, action.ready.link_template)
        environ = environment.for_command(action.role, self._run, self._request, action.scheduler, link)
        return environ | {paths.ENDING_VARIABLE: str(local_ending_flag(action.spill))}

    async def _run_command(self, action: actions.RunCommand) -> events.CommandEnded:
        environ = self._environ(action)
        await job_log.writer.flushed(_SHORT_WAIT)
        await self._files.local.flushed(_SHORT_WAIT)
        measuring = self._background.start(self._measure_command())
        try:
            code = await self._command.run(self._request.command, environ)
        finally:
            measuring.cancel()
        await self._measure_once()
        return events.CommandEnded(code, self._oom_kills.explain(code))

    async def _measure_command(self) -> None:
        for pause in polling.pauses(first=0.5, longest=_MEASURE_EVERY):
            await asyncio.sleep(pause)
            await self._measure_once()

    async def _measure_once(self) -> None:
        with optional("measuring the command's memory", _warn):
            self.post(events.CommandMeasured(await self._command.memory()))

    async def _stop_command(self) -> events.CommandStopped:
        return events.CommandStopped(await self._command.stop())

    async def _finish(self, action: actions.Finish) -> None:
        failures = action.outcome.failures
        if lost := action.lost_node:
            tail: tuple[str, ...] = await in_time(lambda: tails.of_file(self._run.log(lost)), _SHORT_WAIT, ())
            failures = tuple(replace(one, tail=one.tail or tail) if one.host == lost else one for one in failures)
        outcome = replace(action.outcome, finished=time.time(), failures=failures)
        self._files.finish(action, outcome)
        self._links.tell_launcher(Finished(outcome))
        self._outcome.set_result(outcome)
