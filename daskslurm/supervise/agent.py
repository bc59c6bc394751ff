"""One node's agent: reports the node, carries out its part of the plan, and cleans up."""

import asyncio
import os
import shutil
import signal
from contextlib import suppress

from daskslurm import codec, text
from daskslurm.errors import DaskSlurmError, Status
from daskslurm.link import Link, Message
from daskslurm.node import cgroup, counters, facts, spill
from daskslurm.plan.model import NodePlan, Role, Shared
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import Contact, Request
from daskslurm.runtime.spec import SCHEDULER, WORKERS, Child, Spec
from daskslurm.settings.options import Settings
from daskslurm.slurm.task import Task
from daskslurm.supervise import aftermath, environment, joining, logs, report
from daskslurm.supervise.children import SERVER, Children
from daskslurm.supervise.closing import Farewell
from daskslurm.supervise.tasks import Background, in_thread

_NAMES = {SCHEDULER: "the scheduler", WORKERS: "the nannies' process", SERVER: "the fork server"}
_PROBE_DEADLINE = 3.0


class Agent:
    def __init__(self, run: RunDirectory, request: Request, task: Task, key: bytes, log: logs.NodeLog) -> None:
        self._run = run
        self._request = request
        self._settings = codec.load(Settings, request.settings)
        self._task = task
        self._key = key
        self._log = log
        self._background = Background(self._fail)
        self._children = Children(log.descriptor, self._background, self._from_child)
        self._head: Link
        self._pulse: Link | None = None
        self._spill = ""
        self._interfaces: tuple[str, ...] = ()
        self._before: counters.Reading | None = None
        self._usage: dict[str, object] = {}
        self._notes: list[str] = []
        self._memory = 0
        self._oom_kills = cgroup.oom_kills()
        self._started = self._failed = self._stopping = False

    async def serve(self, head: Link, contact: Contact) -> bool:
        """Returns whether it was the head that ended it."""
        self._head = head
        head.keep_alive(self._settings.node_timeout)
        self._background.start(self._report_facts(contact))
        async for message in head:
            match message["kind"]:
                case "probe":
                    self._background.start(self._probe(message["address"], contact.port))
                case "plan":
                    await asyncio.wait([self._background.start(self._carry_out(message))])
                case "relay":
                    self._children.tell(message["to"], message["message"])
                case "disown":
                    self._children.disown()
                    self._head.send("disowned")
                case "stop":
                    if message["why"]:
                        logs.write(f"{self._task.node}: stopping: {message['why']}")
                    await self._stop()
                    return True
        self._started = False  # with the head gone, workers would only wait for the scheduler
        await self._stop()
        return False

    def guard(self, process_group: int) -> None:
        self._children.guard(process_group)

    def signalled(self, number: int) -> None:
        """The head decides, so that the command hears of it before the workers go."""
        self._head.send("signalled", number=number)

    async def _report_facts(self, contact: Contact) -> None:
        task, request = self._task, self._request
        memory, gpus = (
            request.node_memory.get(task.node, task.memory),
            request.node_gpus.get(task.node, task.gpus),
        )
        grant = facts.Grant(task.cpus, memory, gpus, task.tasks_on_node)
        is_head, thorough = task.node == contact.node, request.purpose != "up"
        found = await in_thread(
            lambda: facts.gather(
                task.node, grant, self._settings, request.job_variables, contact.addresses, is_head, thorough
            )
        )
        self._memory = found.memory
        self._head.send("facts", facts=found)

    async def _probe(self, address: str, port: int) -> None:
        if self._pulse:
            self._pulse.close()
        # On a large fabric, all nodes' first contact with the head queues up for address resolution.
        deadline = _PROBE_DEADLINE + min(len(self._request.nodes) / 25, 20)
        try:
            pulse = await joining.call(self._run, [address], port, self._key, "pulse", deadline, node=self._task.node)
        except ConnectionError as error:
            self._head.send("probed", problem=str(error))
            return
        self._pulse = pulse
        pulse.keep_alive(self._settings.node_timeout, expect_beats=False)
        self._head.send("probed", problem="")
        await pulse.receive()

    async def _carry_out(self, message: Message) -> None:
        node, shared = codec.load(NodePlan, message["node"]), codec.load(Shared, message["shared"])
        if self._children.disowned:  # this plan replaces an earlier one
            await self._children.stop(gently=False)
            self._children = Children(self._log.descriptor, self._background, self._from_child)
            self._started = False
        try:
            self._spill = self._spill or spill.create(node.spill_parent, self._request.job)
        except OSError as error:
            cause = f"cannot create a spill directory in {node.spill_parent}: {error.strerror}"
            raise DaskSlurmError(cause, "pass a --local-directory that is writable on every node") from None

        def child(role: Role) -> Child:
            environ = environment.for_role(role, self._run, self._request, {"temporary-directory": self._spill})
            return Child(-1, environ, role.options)

        spec = Spec(
            shared, node, {}, self._spill, message["import_paths"], message["token"], self._settings.node_timeout
        )
        roles = {WORKERS: child(node.worker_role)}
        if message["scheduler"]:
            scheduler = {SCHEDULER: child(codec.load(Role, message["scheduler"]))}
            if message["scheduler_alone"]:
                await self._children.start(spec, scheduler)
            else:
                roles = scheduler | roles
        await self._children.start(spec, roles)
        self._log.note(f"starting {text.count(len(node.workers), 'worker')} on {node.address}")
        if self._settings.fabric_check != "off":
            self._interfaces = node.interfaces
            self._background.start(self._read_first_counters())

    async def _read_first_counters(self) -> None:
        self._before = await in_thread(self._read_counters)

    def _read_counters(self) -> counters.Reading:
        return counters.read_ports() | counters.read_interfaces(self._interfaces)

    def out_of_memory(self, code: int) -> str:
        """The explanation, if it was the kernel that killed a process that ended with `code`."""
        if code not in (-signal.SIGKILL, 128 + signal.SIGKILL) or cgroup.oom_kills() <= self._oom_kills:
            return ""
        self._oom_kills += 1
        return f"was killed as the node ran out of memory (the job may use {text.size(self._memory)} there)"

    def _from_child(self, role: str, message: Message) -> None:
        kind = message["kind"]
        if kind == "usage":
            self._usage |= message
        elif self._stopping:
            return
        elif kind == "failed":
            self._fail(DaskSlurmError(message["cause"], message["fix"], message["status"]), message.get("code", 0))
        elif kind == "exited":
            fix = "see the log; if nothing there explains it, something outside killed it"
            cause = f"{_NAMES[role]} {text.ending(message['code'])}"
            self._fail(DaskSlurmError(cause, fix, Status.DIED), message["code"])
        elif kind == "silent":
            cause = f"{_NAMES[role]} stood still for {text.duration(message['timeout'])}"
            fix = "look for a plugin that blocks; for a huge graph, raise distributed.scheduler.worker-ttl"
            self._fail(DaskSlurmError(cause, fix, Status.DIED))
        elif kind == "restarted":
            oom = self.out_of_memory(message["code"])
            self._head.send(kind, worker=message["worker"], how=oom or message["how"])
        else:
            self._started |= kind == "started"
            self._head.send(**message)

    def _fail(self, error: DaskSlurmError, code: int = 0) -> None:
        """`code` is that of the process whose end the cause tells of, if any."""
        if self._failed or self._stopping:
            return
        self._failed = True
        tail = logs.tail(self._log.path) if self._spill else ()
        self._log.note(f"failed: {error}")
        cause, fix = error.cause, error.fix
        if oom := self.out_of_memory(code):
            cause, fix = cause.replace(text.ending(code), oom), report.MORE_MEMORY
        self._head.send("failed", cause=cause, fix=fix, status=error.status, code=code, tail=tail)

    async def _stop(self) -> None:
        self._stopping = True
        self._log.note("stopping")
        # Closing connections move error counters, so read them first.
        after = None
        with suppress(TimeoutError):
            after = await asyncio.wait_for(in_thread(self._read_counters), 2) if self._before is not None else None
        if self._spill and spill.is_full(self._spill):
            self._notes.append(
                f"the spill disk at {os.path.dirname(self._spill)} is full; pass another --local-directory"
            )
        for role in await self._children.stop(gently=self._started):
            self._notes.append(f"{_NAMES[role]} did not stop when asked, and was killed")
        if self._log.lost_lines or spill.is_full(self._run.path):
            self._notes.append(f"the log disk at {text.path(self._run.path)} is full, so logs are cut short")
        comparison = counters.compare(self._before, after) if self._before and after is not None else None
        self._head.send("stopped", farewell=Farewell(comparison, self._usage, tuple(self._notes)))
        await self._remove_spill()
        self._background.cancel()
        await self._head.flush_and_close()

    async def _remove_spill(self) -> None:
        def remove() -> None:
            for _ in range(3):  # a worker that has just been killed may finish one more file
                shutil.rmtree(self._spill, ignore_errors=True)

        if self._spill:
            with suppress(TimeoutError):
                await asyncio.wait_for(in_thread(remove), aftermath.CLEAN_UP_DEADLINE)
            if os.path.exists(self._spill):
                logs.write(f"{self._task.node}: could not remove {self._spill}")
