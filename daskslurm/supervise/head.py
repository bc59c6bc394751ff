"""The first node's agent decides: ready, failed or done."""

import asyncio
import os
import signal
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from daskslurm import codec, text
from daskslurm.errors import DaskSlurmError, Status
from daskslurm.link import Link, Message
from daskslurm.plan import describe
from daskslurm.plan.model import Plan, Refusal
from daskslurm.plan.proof import Proof
from daskslurm.rundir import scheduler_file
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import Failure, Outcome, Progress, Ready, Request
from daskslurm.settings.options import Settings
from daskslurm.supervise import command, environment, greeting, joining, logs, report, roster, script, signals
from daskslurm.supervise.agent import Agent
from daskslurm.supervise.bulletin import Bulletin
from daskslurm.supervise.clock import Clock
from daskslurm.supervise.meeting import Meeting
from daskslurm.supervise.startup import Abandoned, Startup, Survey
from daskslurm.supervise.tasks import Background
from daskslurm.supervise.verdict import Verdict
from daskslurm.supervise.winding_up import WindingUp

# Slurm signals a job's nodes one after another. A node signalled longer ago than this was signalled alone.
_SIGNAL_SPREAD = 2.0
_MOST_RESTART_LINES = 10
_SNAPSHOT_DEADLINE = 2.0


class Head:
    def __init__(self, run: RunDirectory, request: Request, name: str, agent: Agent) -> None:
        self._run = run
        self._request = request
        self._settings = settings = codec.load(Settings, request.settings)
        self._name = name
        self._agent = agent
        self._verdict = Verdict()
        self._background = Background(self._own_failure)
        self.meeting = Meeting(joining.run_name(run), request.nodes, settings.node_timeout, self, self._visit)
        self._bulletin = Bulletin(run, self._progress)
        self._roster = roster.Roster(run, settings, name, self.meeting, self._verdict, self._remove_workers)
        self._startup = Startup(request, settings, name, self.meeting, self._roster, self._bulletin.moved)
        self._clock = Clock(run, request, settings.grace, in_slurm=not settings.local)
        self._command = command.Command(agent.guard)
        self._end = WindingUp(run, request, settings, name)
        self._plan: Plan | None = None
        self._restarts: Counter[str] = Counter()
        self._stop_signal_at = -_SIGNAL_SPREAD * 2
        self.launcher: Link | None = None
        self.launcher_died = False

    async def conduct(self) -> Outcome:
        self._background.start(self._bulletin.keep_posting())
        self._background.start(self._clock.watch())
        self._background.start(self._work())
        self._background.start(self._attend_command())
        status, reason = await self._verdict.wait()
        self._background.cancel()
        self._roster.phase = report.STOPPING
        if self.launcher:
            self.launcher.send("stopping")
        started = self._plan if self._request.purpose == "up" and not self._settings.dry_run else None
        return await self._end.wind_up(status, reason, self._verdict.failures, started, self._command, self.meeting)

    async def _work(self) -> None:
        request, settings, startup = self._request, self._settings, self._startup
        published = Path(os.path.expandvars(settings.scheduler_file or "") or self._run.job.scheduler_file)
        if request.purpose == "up" and not settings.dry_run:
            scheduler_file.clear(published)
            if request.command:
                command.check(request.command, settings.env.get("PATH"))
        with suppress(Abandoned):
            await startup.meet()
            if request.purpose != "up":
                await self._examine()
                return
            shown = await script.read_in_time(request.command, request.directory, settings.env.get("PATH"))
            self._plan = plan = await startup.make_plan(collections=shown.collections)
            overview = describe.overview(plan, startup.warnings, most=10**6 if settings.dry_run else 6)
            if settings.dry_run:
                self._end.lines += [*overview, *describe.roles(plan)]
                self._verdict.end(Status.OK, "dry run")
                return
            logs.say(f"job {request.job}: {overview[0]}", *overview[1:])
            if shown.opening and plan.shared.fork:
                environ = environment.for_command(plan.command_role, self._run, request)
                await self._command.prepare(request.command, shown, environ)
            await self._serve(plan, published)

    async def _examine(self) -> None:
        startup, network, problem = self._startup, None, ""
        try:
            network = await startup.find_network()
        except Refusal as refusal:
            problem = str(refusal)
        survey = Survey(tuple(startup.nodes), network, problem, tuple(startup.warnings))
        self._run.write(survey)
        if self._request.purpose == "bandwidth":
            self._plan = plan = await startup.make_plan(network)
            try:
                plan, _, proof = await self._start_proven(plan)
                startup.warnings += proof.warnings
                survey = replace(survey, transport=proof.transport, measured=await startup.measure(plan))
            finally:  # a failed proof is what a bug report needs most
                findings, warnings = tuple(startup.findings), tuple(dict.fromkeys(startup.warnings))
                self._run.write(replace(survey, mode=self._plan.shared.mode, findings=findings, warnings=warnings))
        self._verdict.end(Status.OK, "examined")

    async def _start_proven(self, plan: Plan) -> tuple[Plan, Message, Proof]:
        """Returns the plan that is in force, and where the scheduler listens."""
        startup = self._startup
        listening = await startup.start(plan)
        proof = await startup.prove(plan)
        if proof.faults:
            self._plan = plan = await startup.fall_back(plan, proof.ucx_fault)
            startup.warnings.append(f"starting again in {describe.mode(plan)}; {next(iter(proof.faults.values())).fix}")
            if self._request.purpose == "up":
                logs.say(f"WARNING: {startup.warnings[-1]}", *describe.shapes(plan, most=6))
            listening = await startup.start(plan)
            proof = await startup.prove(plan)
        return plan, listening, proof

    async def _serve(self, plan: Plan, published: Path) -> None:
        request, startup = self._request, self._startup
        plan, listening, proof = await self._start_proven(plan)
        if self._verdict.reached:
            return
        ready = Ready(
            address=listening["address"],
            scheduler_id=listening["id"],
            scheduler_file=str(published),
            head=self._name,
            dashboard_port=listening["dashboard_port"],
            dashboard_path=listening["dashboard_path"],
            token=startup.token,
            login=request.login,
            transport=proof.transport,
            seconds=round(max(0, time.time() - request.created), 2),
        )
        self._run.write(ready)  # first, so that whoever is left can withdraw the scheduler file
        self._end.mark_ready(ready)
        scheduler_file.publish(ready)
        self._roster.phase = report.RUNNING
        await self._bulletin.post()
        startup.tell_scheduler("ready", serving=not request.command, idle_timeout=self._settings.idle_timeout)
        logs.say(*(f"WARNING: {warning}" for warning in text.few(proof.warnings, 3)))
        logs.say(*greeting.ready_lines(ready, self._progress(), request.job, serving=not request.command))
        if request.command:
            address, link = listening["fast_address"], ready.dashboard_link()
            environ = environment.for_command(plan.command_role, self._run, request, address, link)
            await self._command.run(request.command, environ)

    async def _attend_command(self) -> None:
        code = await self._command.ended()
        status = self._end.command_status = code if code >= 0 else 128 - code
        phase, ahead = self._roster.phase, " during its first imports" * (not self._command.began)
        if oom := self._agent.out_of_memory(code):
            self._verdict.fail(Failure(self._name, phase, f"the command {oom}", report.MORE_MEMORY, status))
        elif code == Status.OK and not ahead:
            await self._snapshot()  # a script may end quietly as its scheduler dies, and be heard of first
            self._verdict.end(status, "the command succeeded")
        else:  # it may only have been the first to notice that the cluster broke
            cause, status = f"the command {text.ending(code)}{ahead}", status or Status.DIED
            self._verdict.fail(Failure(self._name, phase, cause, "see its output above", status, True))

    async def _snapshot(self) -> Message:
        """Empty if the scheduler is busy, or dead."""
        self.meeting.replies["snapshot"].clear()
        self._startup.tell_scheduler("snapshot")
        with suppress(TimeoutError):
            return await asyncio.wait_for(self.meeting.from_one(self._name, "snapshot"), _SNAPSHOT_DEADLINE)
        return {}

    def _own_failure(self, error: DaskSlurmError) -> None:
        self._roster.blame({self._name: error})

    def heard(self, node: str, message: Message) -> None:
        match message["kind"]:
            case "failed":
                error = DaskSlurmError(message["cause"], message["fix"], message["status"])
                # Some sites signal every process of a job, and a child may die before the head has its own TERM.
                self._roster.blame({node: error}, consequence=message["code"] == -signal.SIGTERM, tail=message["tail"])
            case "restarted":
                self._note_restart(node, message["worker"], message["how"])
            case "warning":
                logs.say(f"warning: {message['line']}")
            case "signalled":
                self._background.start(self._node_signalled(node, message["number"]))
            case "closed" if self._roster.phase != report.RUNNING:
                self._own_failure(
                    DaskSlurmError("the scheduler closed before it was ready", "see the log", Status.DIED)
                )
            case "closed" if not self._request.command:
                idle = message["idle"] and f"idle for {text.duration(message['idle'])}"
                self._verdict.end(Status.OK, idle or "a client shut the cluster down")
            case "facts" | "started":
                self._bulletin.moved()

    def lost(self, node: str, silent: bool, on_fast_network: bool) -> None:
        self._roster.lost(node, silent, self._plan.network if on_fast_network and self._plan else "")

    def _note_restart(self, node: str, worker: str, how: str) -> None:
        if self._verdict.reached:
            return
        self._restarts[worker] += 1
        if "out of memory" in how:
            self._end.explanations[f"{node}: a worker {how}; {report.MORE_MEMORY}"] = None
        if self._restarts.total() <= _MOST_RESTART_LINES:
            more = "; further restarts go to the node logs" * (self._restarts.total() == _MOST_RESTART_LINES)
            logs.say(f"worker {worker} {how}; restarting it{more}")

    def _remove_workers(self, node: str) -> None:
        if self._plan and node in self._plan.nodes:
            self._startup.tell_scheduler("drop", workers=[worker.name for worker in self._plan.nodes[node].workers])
        self._bulletin.moved()

    def signalled(self, number: int) -> None:
        if number in signals.WARNINGS:
            self._clock.warn_for_good(f"{signal.Signals(number).name} was received")
            return
        repeated = time.monotonic() - self._stop_signal_at < _SIGNAL_SPREAD
        self._stop_signal_at = time.monotonic()
        if number == signal.SIGINT:
            self._verdict.end(Status.INTERRUPTED, "interrupted")
        elif not repeated:
            self._verdict.hold(self._clock.explain_term())

    async def _node_signalled(self, node: str, number: int) -> None:
        if number in signals.WARNINGS:
            self.signalled(number)
            return
        await asyncio.sleep(_SIGNAL_SPREAD)
        if time.monotonic() - self._stop_signal_at > 2 * _SIGNAL_SPREAD:
            self._roster.signalled(node, number)

    def _progress(self) -> Progress:
        present, started = self.meeting.expected, self.meeting.replies["started"]
        workers = {name: len(node.workers) for name, node in self._plan.nodes.items()} if self._plan else {}
        return Progress(
            phase=self._roster.phase,
            nodes=len(self.meeting.replies["facts"]),
            expected_nodes=len(present),
            workers=sum(workers.get(name, 0) for name in started),
            expected_workers=sum(workers.get(name, 0) for name in present),
            mode=self._plan.shared.mode if self._plan else self._settings.mode,
        )

    async def _visit(self, link: Link, hello: Message) -> None:
        if hello["kind"] == "launcher":
            await self._hear_launcher(link)
            return
        if hello["kind"] == "down":
            self._verdict.end(Status.OK, "stopped by `daskslurm down`")
        snapshot = await self._snapshot() if hello["kind"] == "status" and self._roster.phase == report.RUNNING else {}
        link.send("answer", snapshot=snapshot, restarts=self._restarts.total(), lost=self._roster.dropped)
        await link.flush_and_close()

    async def _hear_launcher(self, link: Link) -> None:
        self.launcher = link
        # A launcher on a login node may be stopped with Ctrl-Z, so its silence means nothing.
        link.keep_alive(self._settings.node_timeout, expect_beats=False)
        async for message in link:
            if message["kind"] == "signal":
                self.signalled(message["number"])
            elif message["kind"] == "ended":
                # A node that has joined is missed by its own link.
                absent = [node for node in message["nodes"] if node not in self.meeting.replies["facts"]]
                self._roster.blame(dict.fromkeys(absent, roster.task_ended(message["how"], joined=False)))
        self.launcher, self.launcher_died = None, True
        fix = "keep `daskslurm up` running, and start it with `exec` in a batch script"
        self._own_failure(DaskSlurmError("the launcher died", fix, Status.DIED))
