"""The head's real step, in a world of made-up agents, with seeded delays, outages, pauses and faults."""

import heapq
import itertools
import random
import signal
from dataclasses import replace

from daskslurm import codec
from daskslurm.head import actions, events, step
from daskslurm.head.script import Script
from daskslurm.head.state import Stage, initial_state
from daskslurm.plan.findings import Finding
from daskslurm.protocol import agent, roles
from daskslurm.protocol.hellos import Load
from daskslurm.protocol.message import VERSION
from daskslurm.protocol.session import DIAL_TIMEOUT, HEARTBEATS_PER_TIMEOUT
from daskslurm.rundir.records import Request
from daskslurm.settings.options import Settings
from daskslurm.slurm.job import SlurmJob
from tests.unit import nodes

HEAD = "n1"
SCHEDULER = {"10.0.0.1": "tcp://10.0.0.1:1"}


class Agent:
    """Answers as a healthy node does. Its link keeps order, and holds everything during an outage."""

    def __init__(self, world, facts):
        self.world, self.facts, self.name = world, facts, facts.name
        self.alive, self.down_until = True, 0.0
        self.has_network_link = self.network_cut = self.scheduler_dead = False
        self.ignores = ()  # kinds of message
        self._last = {"up": 0.0, "down": 0.0}

    def carry(self, direction, call):
        def deliver():
            if self.world.now < self.down_until:
                self.world.at(self.down_until, deliver, order)
            else:
                call()

        # The head's own agent is in its process.
        delay = self.world.delay() / (20 if self.name == HEAD else 1)
        self._last[direction] = time = max(self._last[direction], self.world.now + delay)
        order = self.world.at(time, deliver)

    def post(self, event):
        if self.alive:
            self.carry("up", lambda: self.world.post(event))

    def say(self, message):
        self.post(events.AgentMessage(self.name, message))

    def join(self, protocol=VERSION):
        self.post(events.AgentLinked(self.name, protocol))
        self.say(agent.Facts(self.facts))
        self.heartbeat()

    def heartbeat(self):
        self.post(events.AgentHeartbeat(self.name))
        if self.has_network_link and not self.network_cut:
            self.post(events.AgentHeartbeat(self.name, on_workers_network=True))
        self.world.after(self.world.settings.node_timeout / HEARTBEATS_PER_TIMEOUT, self.heartbeat)

    def die(self):
        self.post(events.AgentDisconnected(self.name))
        self.alive = False

    def verify(self, probes):
        world = self.world
        findings = [
            Finding(one.worker, silent="no answer") if world.probes_time_out else world.finding(one) for one in probes
        ]
        world.probing = world.probes_time_out = False
        if not self.scheduler_dead:
            self.say(roles.Verified(tuple(findings)))

    def hear(self, message):
        if isinstance(message, self.ignores) or (self.scheduler_dead and isinstance(message, roles.ToScheduler)):
            return
        match message:
            case agent.TryNetwork():
                self.has_network_link = True
                self.say(agent.NetworkTried())
            case agent.Start(scheduler=scheduler) if scheduler:
                self.say(roles.Listening("id", "tcp://10.0.0.1:1", "tcp://10.0.0.1:1", 2, "/status", False, SCHEDULER))
            case roles.StartWorkers():
                self.world.after(5 * self.world.delay(), lambda: self.say(roles.WorkersStarted("/spill")))
            case roles.Verify(probes):
                self.world.probing = True
                self.world.after(10 * self.world.delay(), lambda: self.verify(probes))
            case agent.AbandonPlan():
                self.say(agent.PlanAbandoned())
            case roles.ReportLoad(question):
                self.say(roles.LoadReported(question, Load(1, 1, 1)))
            case agent.Stop():
                self.say(agent.Stopped())
                self.die()


class World:
    """`now` is the head's time, so a suspended job shows only as `Resumed` and as nodes that wake a little apart."""

    def __init__(self, facts=3, seed=0, command_takes=100.0, limit=None, request=(), **options):
        self.random = random.Random(seed)
        self.now, self.done = 0.0, []
        self.settings = Settings(**options)
        facts = [nodes.node(number + 1) for number in range(facts)] if isinstance(facts, int) else facts
        self.agents = {one.name: Agent(self, one) for one in facts}
        own = Request("1", tuple(self.agents), codec.plain(self.settings), ("job",), launcher=True, job_end=limit)
        self.state = initial_state(replace(own, **dict(request)), self.settings, HEAD, "token", wall_time=0)
        self.limit, self.view, self.slurm_answers = limit, {}, True
        self.command_takes, self.command_running, self.command_code = command_takes, False, None
        self.probing = self.probes_time_out = False
        self.finding = lambda probe: Finding(probe.worker, probe.peer)
        self._queue, self._order = [], itertools.count()

    def delay(self):
        return self.random.uniform(0.001, 0.1)

    def at(self, time, call, order=None):
        order = next(self._order) if order is None else order
        heapq.heappush(self._queue, (time, order, call))
        return order

    def after(self, seconds, call):
        self.at(self.now + seconds, call)

    def soon(self, event):
        self.after(self.delay(), lambda: self.post(event))

    def post(self, event):
        for action in step.on_event(self.state, event, self.now):
            self.done.append((self.now, action))
            self._carry_out(action)

    def _carry_out(self, action):
        match action:
            case actions.Send(name, message):
                self.agents[name].carry("down", lambda: self.agents[name].hear(message))
            case actions.Prepare():
                self.soon(events.Prepared(Script(), "scheduler.json"))
            case actions.ListLogs():
                self.soon(events.LogsListed(frozenset()))
            case actions.Publish():
                self.soon(events.Published())
            case actions.AskSlurm(about_sigterm):
                job = SlurmJob("1", **{"state": "RUNNING"} | self.view, end=self.limit, seen_at=self.now)
                self.soon(events.SlurmAnswered(job if self.slurm_answers else None, about_sigterm))
            case actions.RunCommand():
                self.command_running = True
                self.after(self.command_takes, lambda: self.end_command(0))
            case actions.StopCommand():
                self.end_command(-signal.SIGTERM)
                self.soon(events.CommandStopped())

    def end_command(self, code):
        if self.command_running:
            self.command_running, self.command_code = False, code
            self.after(0, lambda: self.post(events.CommandEnded(code)))

    def _tick(self):
        self.post(events.Tick())
        self.after(step.next_tick(self.state), self._tick)

    def hold(self, name, seconds):
        self.agents[name].down_until = max(self.agents[name].down_until, self.now + seconds)

    def outage(self, name, seconds):
        self.hold(name, seconds + self.random.uniform(0, DIAL_TIMEOUT))

    def suspend_and_resume(self):
        self.probes_time_out = self.probing
        self.post(events.Resumed())
        for name in sorted(self.agents):
            self.hold(name, 3 * self.delay())

    def kill_scheduler(self, command_code):
        """The command may notice first."""
        self.agents[HEAD].scheduler_dead = True
        self.after(self.delay(), lambda: self.agents[HEAD].say(agent.NodeFailed("the scheduler died", "", 70)))
        self.after(self.delay(), lambda: self.end_command(command_code))

    def begin(self):
        self.post(events.Began())
        self._tick()
        for name in sorted(self.agents):
            self.after(10 * self.delay(), self.agents[name].join)

    def run(self):
        self.begin()
        while self.state.stage is not Stage.DONE:
            self.now, _, call = heapq.heappop(self._queue)
            assert self.now < 5000, f"it hangs at {self.state.stage}"
            call()
        (finish,) = self.actions(actions.Finish)
        assert isinstance(self.done[-1][1], actions.Exit) and len(self.actions(actions.Exit)) == 1
        return finish.outcome

    def actions(self, kind):
        return [action for _, action in self.done if isinstance(action, kind)]

    def times(self, kind):
        return [time for time, action in self.done if isinstance(action, kind)]

    @property
    def log(self):
        return "\n".join(line for say in self.actions(actions.Say) for line in say.lines)
