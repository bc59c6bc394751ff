"""An agent reports its node's facts, carries out its part of the plan, and cleans up."""

import asyncio
import os
import shutil
import signal
from dataclasses import replace
from enum import Enum, auto

from daskslurm import codec, text
from daskslurm.agent import import_cache
from daskslurm.agent.children import SERVER, Children, HeartbeatTimeout
from daskslurm.agent.log import NodeLog
from daskslurm.errors import DaskSlurmError, Status
from daskslurm.imports import hook
from daskslurm.node import cgroup, counters, facts, spill
from daskslurm.plan.model import Role
from daskslurm.process import environment
from daskslurm.process.background import Background, in_thread, in_time
from daskslurm.process.optional import optional, optionally
from daskslurm.protocol import agent as messages
from daskslurm.protocol import channel, joining, roles
from daskslurm.protocol.hellos import WorkerNetworkHello
from daskslurm.protocol.message import Message
from daskslurm.protocol.roles import Death, DeathCause
from daskslurm.protocol.session import Session, longest_silence
from daskslurm.protocol.spec import SCHEDULER, WORKERS, RoleSpec, Spec
from daskslurm.report import conclusion, deaths, job_log
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import Contact, Purpose, Request
from daskslurm.settings.options import Settings
from daskslurm.slurm import task as slurm_task
from daskslurm.slurm.task import Task

_NAMES = {SCHEDULER: "the scheduler", WORKERS: "the nannies' process", SERVER: "the fork server"}
_PROBE_TIMEOUT = 3.0
_LOG_TIMEOUT = 20.0  # One node's log is not worth holding all the job's nodes for longer.
_QUERY_TIMEOUT = 2.0  # It bounds optional queries, such as for counters and free space.


class StopReason(Enum):
    REQUESTED = auto()
    HEAD_DIED = auto()
    HEAD_SILENT = auto()


class Agent:
    def __init__(self, run: RunDirectory, request: Request, task: Task, key: bytes, log: NodeLog) -> None:
        self.oom_kills = cgroup.OomKills()
        self._run = run
        self._request = request
        self._settings = codec.load(Settings, request.settings)
        self._task = task
        self._key = key
        self._log = log
        self._background = Background(self._fail)
        self._children = Children(log, self._background, self._from_child)
        self._head: Session
        self._worker_network_session: Session | None = None
        self._stop_reason = StopReason.HEAD_DIED
        self._spill = ""
        self._interfaces: tuple[str, ...] = ()
        self._before: counters.Reading | None = None
        self._memory = 0
        self._cache_updater: import_cache.CacheUpdater | None = None
        self._started = self._failed = self._stopping = self._gently = False

    async def serve(self, head: Session, contact: Contact) -> StopReason:
        self._head = head
        if self._task.node == contact.node and self._settings.caches_imports and hook.current:
            self._cache_updater = import_cache.CacheUpdater(hook.current)
        self._background.start(self._report_facts(contact))
        self._background.start(self._watch_head())
        starting: asyncio.Task[None] | None = None
        async for message in head:
            match message:
                case messages.Stop(why, gently):
                    if why:
                        job_log.write(f"{self._task.node}: stopping: {why}")
                    self._stop_reason = StopReason.REQUESTED
                    self._gently = gently
                    break
                case messages.TryNetwork():
                    self._background.start(self._try_network(message, contact.port))
                case messages.Start():
                    starting = self._background.start(self._start(message))
                case messages.AbandonPlan():
                    self._children.abandon()
                    head.send(messages.PlanAbandoned())
                case roles.StartWorkers() | roles.ToScheduler():
                    self._background.start(self._relay(message, after=starting))
        if starting:
            await asyncio.wait([starting], timeout=_QUERY_TIMEOUT)
        await self._stop()
        return self._stop_reason

    def set_command_group(self, process_group: int) -> None:
        self._children.set_command_group(process_group)

    def signalled(self, number: int) -> None:
        self._head.send(messages.AgentSignalled(number))

    async def _watch_head(self) -> None:
        """Stop if the head is silent. Wait one heartbeat longer than the head does, since it can report more."""
        while self._head.silence < longest_silence(self._settings.node_timeout) + self._head.interval:
            await asyncio.sleep(self._head.interval / 2)
        died = self._head.peer and await channel.is_refused(*self._head.peer, _QUERY_TIMEOUT)
        if not self._stopping:
            self._stop_reason = StopReason.HEAD_DIED if died else StopReason.HEAD_SILENT
            self._head.abandon()

    async def _report_facts(self, contact: Contact) -> None:
        task = self._task
        request = self._request
        asked = slurm_task.memory(request.shell_variables, task.node, task.cpus)
        grant = facts.GrantedResources(
            cpus=task.cpus,
            memory=request.node_memory.get(task.node) or asked or task.memory,
            gpus=request.node_gpus.get(task.node, task.gpus),
            tasks=task.tasks_on_node,
            most_cpus=request.node_cpus.get(task.node),
            fraction=request.node_fractions.get(task.node, 1),
            notebook_memory=request.notebook_memory.get(task.node, 0),
        )
        is_head = task.node == contact.node
        thorough = request.purpose is not Purpose.UP
        peers = (*contact.addresses, *(request.joins.contact.addresses if request.joins else ()))
        checking = (
            self._background.start(self._check_import_cache(self._cache_updater)) if self._cache_updater else None
        )
        found = await in_thread(
            lambda: facts.gather(task.node, grant, self._settings, request.job_variables, peers, is_head, thorough)
        )
        self._memory = found.memory
        self._head.send(messages.Facts(found, await checking if checking else {}))

    def _warn(self, line: str) -> None:
        self._head.send(roles.Warn(line))

    async def _check_import_cache(self, updater: import_cache.CacheUpdater) -> dict[str, str]:
        with optional("checking the import cache", self._warn):
            return await updater.check()
        return {}

    async def _try_network(self, message: messages.TryNetwork, port: int) -> None:
        if self._worker_network_session:
            self._worker_network_session.abandon()
        # On a large fabric, all nodes' first contact with the head queues up for address resolution.
        timeout = _PROBE_TIMEOUT + min(len(self._request.nodes) / 25, 20)
        if message.is_last:  # A failure would end the job, so a few seconds of silence must not count as one.
            timeout = max(timeout, self._settings.node_timeout)
        caller = joining.Caller(
            [message.address], port, self._key, joining.hello(WorkerNetworkHello, self._run, node=self._task.node)
        )
        try:
            self._worker_network_session = await caller.open_session(self._settings.node_timeout, timeout)
            if joins := self._request.joins:
                link = await channel.dial([message.cluster_address], joins.contact.port, self._key, timeout)
                link.close()
        except ConnectionError as error:
            self._head.send(messages.NetworkTried(str(error)))
        else:
            self._head.send(messages.NetworkTried())

    async def _relay(self, message: Message, after: asyncio.Task[None] | None) -> None:
        if after and not after.done():
            await asyncio.wait([after])
        self._children.send(SCHEDULER if isinstance(message, roles.ToScheduler) else WORKERS, message)

    async def _start(self, message: messages.Start) -> None:
        node = message.node
        if self._children.abandoned:  # This plan replaces an earlier one.
            await self._children.stop(gently=False)
            self._children = Children(self._log, self._background, self._from_child)
            self._started = False
        try:
            self._spill = self._spill or await in_thread(lambda: spill.create(node.spill_parent, self._request.job))
        except OSError as error:
            cause = f"cannot create a spill directory in {node.spill_parent}: {error.strerror}"
            raise DaskSlurmError(cause, "pass a --local-directory that is writable on every node") from None
        if self._cache_updater and not self._cache_updater.has_journal:
            await self._cache_updater.keep_journal(self._spill)
            self._background.start(
                optionally("filling the import cache", self._warn, self._cache_updater.keep_filling())
            )
        import_cache.pass_on(self._settings.caches_imports)

        def role_spec(role: Role) -> RoleSpec:
            environ = environment.for_role(role, self._run, self._request, {"temporary-directory": self._spill})
            return RoleSpec(-1, environ, role.options)

        spec = Spec(
            shared=message.shared,
            node=node,
            children={},
            spill=self._spill,
            import_paths=message.import_paths,
            token=message.token,
            node_timeout=self._settings.node_timeout,
            import_fingerprints=message.import_fingerprints,
        )
        wanted = {WORKERS: role_spec(node.worker_role)}
        if message.scheduler and message.scheduler_alone:
            await self._children.start(spec, {SCHEDULER: role_spec(message.scheduler)})
        elif message.scheduler:
            wanted = {SCHEDULER: role_spec(message.scheduler)} | wanted
        await self._children.start(spec, wanted)
        self._log.note(f"starting {text.count(len(node.workers), 'worker')} on {node.address}")
        if self._settings.fabric_check != "off":
            self._interfaces = node.interfaces
            self._background.start(optionally("reading the error counters", self._warn, self._read_first_counters()))

    async def _read_first_counters(self) -> None:
        self._before = await in_thread(self._read_counters)

    def _read_counters(self) -> counters.Reading:
        return counters.read_ports() | counters.read_interfaces(self._interfaces)

    def _explained(self, death: Death) -> Death:
        if death.cause is DeathCause.EXITED and self.oom_kills.explain(death.exit_code):
            return replace(death, cause=DeathCause.OUT_OF_MEMORY, limit=self._memory)
        return death

    def _from_child(self, role: str, message: Message) -> None:
        match message:
            case roles.WorkerUsage() | roles.Sampled():
                self._head.send(message)
            case _ if self._stopping:
                pass
            case roles.RoleFailed(cause, fix, status):
                self._fail(DaskSlurmError(cause, fix, status))
            case roles.WorkerGivenUp(death):
                self._fail(deaths.worker_given_up(replace(message, death=self._explained(death))), death.exit_code)
            case roles.Exited(code):
                death = self._explained(Death(DeathCause.EXITED, code))
                fix = "see the log; if nothing there explains it, something outside killed it"
                if deaths.is_out_of_memory(death):
                    fix = deaths.MORE_MEMORY
                self._fail(DaskSlurmError(f"{_NAMES[role]} {deaths.describe(death)}", fix, Status.DIED), code)
            case HeartbeatTimeout(seconds):
                fix = "look for a plugin that blocks; for a huge graph, raise distributed.scheduler.worker-ttl"
                self._fail(
                    DaskSlurmError(f"{_NAMES[role]} did not respond for {text.duration(seconds)}", fix, Status.DIED)
                )
            case roles.WorkerRestarted(death=death):
                self._head.send(replace(message, death=self._explained(death)))
            case roles.ToHead():
                self._started |= isinstance(message, roles.WorkersStarted)
                self._head.send(message)

    def _fail(self, error: DaskSlurmError, exit_code: int = 0) -> None:
        """Report the node's first failure. `exit_code` is that of the process whose exit caused it, if any."""
        if self._failed or self._stopping:
            return
        self._failed = True
        tail = self._log.tail() if self._spill else ()
        self._log.note(f"failed: {error}")
        self._head.send(messages.NodeFailed(error.cause, error.fix, error.status, exit_code == -signal.SIGTERM, tail))

    async def _stop(self) -> None:
        self._stopping = True
        self._log.note("stopping")
        filling = self._background.start(self._cache_updater.finish()) if self._cache_updater and self._gently else None
        # Closing connections move error counters, and workers free their disk, so look first.
        comparison = None
        notes = list[str]()
        with optional("reading the error counters and the free space", self._warn):
            comparison, notes = await asyncio.gather(self._compare_counters(), self._disk_notes())
        # With the head gone, workers would only wait for the scheduler.
        for role in await self._children.stop(gently=self._started and self._gently):
            notes.append(f"{_NAMES[role]} did not stop when asked, and was killed")
        if filling:
            await asyncio.wait([filling])
        self._head.send(messages.Stopped(comparison, tuple(notes)))
        _, flushed = await asyncio.gather(self._remove_spill(), self._log.flushed(_LOG_TIMEOUT))
        if not flushed:
            job_log.write(f"{self._task.node}: {text.path(self._run.path)} stalls, so this node's log may be cut short")
        await job_log.writer.flushed(_QUERY_TIMEOUT)
        self._background.cancel()
        await self._head.close()

    async def _compare_counters(self) -> counters.Comparison | None:
        after = await in_time(self._read_counters, _QUERY_TIMEOUT, None) if self._before else None
        return counters.compare(self._before, after) if self._before and after is not None else None

    async def _disk_notes(self) -> list[str]:
        def is_full(path: str) -> bool:
            return bool(path) and spill.is_full(path)

        notes = []
        home = text.path(self._run.path)
        spill_is_full, home_is_full = await in_time(
            lambda: (is_full(self._spill), is_full(str(self._run.path))), _QUERY_TIMEOUT, (False, False)
        )
        if spill_is_full:
            notes.append(f"the spill disk at {os.path.dirname(self._spill)} is full; pass another --local-directory")
        if home_is_full or self._log.disk_refused:
            notes.append(f"the log disk at {home} is full, so logs are cut short")
        if self._log.overflowed:
            notes.append(f"the log disk at {home} stalled, so some of the log is lost")
        return notes

    async def _remove_spill(self) -> None:
        def remove() -> bool:
            for _ in range(3):  # A worker that has just been killed may finish one more file.
                shutil.rmtree(self._spill, ignore_errors=True)
            return not os.path.exists(self._spill)

        if self._spill and not await in_time(remove, conclusion.CLEAN_UP_TIMEOUT, False):
            job_log.write(f"{self._task.node}: could not remove {self._spill}")
