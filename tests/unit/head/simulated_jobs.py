"""The simulated world with further jobs: each has a real head too, under a made-up Slurm and scheduler."""

import heapq
import math
import signal
from dataclasses import replace

from daskslurm import codec
from daskslurm.head import actions, events, step
from daskslurm.head.state import Stage
from daskslurm.protocol import hellos, roles, submitter
from daskslurm.protocol.message import VERSION, Heartbeat
from daskslurm.protocol.roles import JobLoad, Need
from daskslurm.protocol.session import HEARTBEATS_PER_TIMEOUT
from daskslurm.rundir.records import Contact, Membership, ScaleRequest
from daskslurm.settings.options import Settings
from daskslurm.slurm.job import SlurmJob
from tests.unit import nodes
from tests.unit.head.simulation import HEAD, Agent, World

THREADS = 16  # of a further node
_EVERY = 0.5


class Job(World):
    """One that the cluster has submitted. It runs on the cluster's clock."""

    def __init__(self, cluster, job_id, order):
        self.cluster, self.id, self.order = cluster, job_id, order
        self.slurm_state, self.reason, self.began = "PENDING", "Priority", 0.0
        self.started_at = self.ended_at = None
        self.proven = self.cut_off = False
        self._last = {"up": 0.0, "down": 0.0}

    now = property(lambda self: self.cluster.now - self.began, lambda self, _: None)

    def at(self, time, call, order=None):
        return self.cluster.at(time + self.began + 1e-9, lambda: self.slurm_state == "RUNNING" and call(), order)

    def start(self):
        cluster = self.cluster
        if self.slurm_state != "PENDING":
            return
        self.slurm_state, self.reason, self.began, self.started_at = "RUNNING", "None", cluster.now, cluster.now
        if cluster.ended_at is not None:
            self.end("COMPLETED")
            return
        broken = cluster.is_broken(self)
        facts = [
            nodes.node(n + 1, versions=nodes.PLAIN | {"dask": "2" if broken else "1"}) for n in range(self.order.nodes)
        ]
        joins = Membership("1", "1/run-1", Contact(HEAD, (), 0), self.order.number)
        request = {"job": self.id, "command": (), "joins": joins, "group": "default"}
        timeout = cluster.settings.node_timeout
        super().__init__(facts, cluster.random.random(), limit=cluster.job_limit, request=request, node_timeout=timeout)
        if self.limit:
            self.at(self.limit, lambda: self.end("TIMEOUT"))
        self.begin()
        cluster.on_start(self)

    def end(self, state):
        if self.slurm_state in ("PENDING", "RUNNING"):
            self.slurm_state, self.ended_at = state, self.cluster.now
            self._carry("up", lambda: self.cluster.post(events.JobDisconnected(self.id)))

    def preempt(self, grace):
        self.limit, self.view = self.now + grace, {"preempted": True}
        self.at(self.limit, lambda: self.end("PREEMPTED"))
        self.post(events.Signalled(signal.SIGTERM))

    def _carry(self, direction, call):
        self._last[direction] = max(self._last[direction], self.cluster.now + self.cluster.delay())
        if not self.cut_off and self.started_at is not None:
            self.cluster.at(self._last[direction], call)

    def hear(self, event):
        self._carry("down", lambda: self.slurm_state == "RUNNING" and self.post(event))

    def _say(self, message):
        self._carry("up", lambda: self.cluster.post(events.JobMessage(self.id, message)))

    def _heartbeat(self):
        self._say(Heartbeat())
        if self.cluster.ended_at is None:
            self.hear(events.ClusterMessage(Heartbeat()))
        self.after(self.settings.node_timeout / HEARTBEATS_PER_TIMEOUT, self._heartbeat)

    def _carry_out(self, action):
        match action:
            case actions.CallCluster():
                group = self.state.request.group
                details = {
                    "hosts": tuple(self.agents),
                    "group": group,
                    "resources": (group,),
                    "order": self.order.number,
                }
                hello = hellos.JobHello(run="", protocol=VERSION, job=self.id, cluster="", directory=self.id, **details)
                self._carry("up", lambda: self.cluster.post(events.JobLinked(hello)))
                if self.cluster.ended_at is not None:
                    self.after(10, lambda: self.post(events.ClusterLost("no answer")))
                self._heartbeat()
            case actions.TellCluster(message):
                self._say(message)
            case actions.Exit():
                self.end("FAILED" if self.actions(actions.Finish)[0].outcome.status else "COMPLETED")
            case _:
                super()._carry_out(action)


class Scheduler(Agent):
    """The head's own agent, whose scheduler works off `backlog`, in seconds of one thread."""

    def hear(self, message):
        world = self.world
        match message:
            case roles.EnableScaling():
                self._work()
            case roles.Verify(probes, job) if job:
                world.jobs[job].proven = True
                findings = tuple(map(world.finding, probes))
                world.after(world.delay(), lambda: self.say(roles.Verified(findings, job)))
            case roles.Admit(job):
                assert world.jobs[job].proven
                world.drains.pop(job, None)
                world.admitted.add(job)
            case roles.Drain(job):
                world.admitted.discard(job)
                world.drains[job] = message
                seconds = min(world.random.uniform(0, 5), math.inf if message.seconds is None else message.seconds)
                world.after(seconds, lambda: self._drained(message))
            case roles.DropJob(job):
                world.lost += [job] if job in world.admitted or job in world.drains else []
                world.admitted.discard(job)
                world.drains.pop(job, None)
            case roles.FailWaiting(_, cause):
                world.backlog, world.error = 0, cause
            case _:
                super().hear(message)

    def _drained(self, order):
        world = self.world
        if world.drains.get(order.job) is order:
            del world.drains[order.job]
            stays = not order.forced and world.obstacle
            world.admitted |= {order.job} if stays else set()
            self.say(roles.Drained(order.job, order.number, world.obstacle if stays else ""))

    def _work(self, told=None):
        world = self.world
        world.backlog = max(
            0, world.backlog - _EVERY * THREADS * sum(world.jobs[one].order.nodes for one in world.admitted)
        )
        needs = (Need((), math.ceil(world.backlog / 5), not world.admitted),) if world.backlog else ()
        demand = roles.Demand(needs, dict.fromkeys(world.admitted, JobLoad(bool(world.backlog))))
        if demand != told:
            self.say(demand)
        world.after(_EVERY, lambda: self._work(demand))


class ElasticWorld(World):
    """The first job has no workers."""

    def __init__(self, size, seed=0, job_limit=None, queue_wait=(0, 20), nodes_in_a_job=1, **options):
        super().__init__(1, seed, workers_per_node=0, **options)
        self.agents[HEAD] = Scheduler(self, self.agents[HEAD].facts)
        self.group_settings = codec.plain(Settings(nodes=str(nodes_in_a_job)))
        self.state.request = replace(self.state.request, group="default", scaling=(self._request(size),))
        self.job_limit, self.queue_wait = job_limit, queue_wait
        self.jobs, self.admitted, self.drains, self.lost = {}, set(), {}, []
        self.backlog, self.error, self.obstacle, self.ended_at = 0.0, "", "", None
        self.most_queued = self.most_held = 0
        self.partition = "main"
        self.is_broken = lambda job: False
        self.refusal = lambda order: None
        self.on_start = lambda job: None

    def _request(self, size):
        return ScaleRequest(size, None, self.group_settings)

    def scale(self, size):
        self.post(events.Requested(0, hellos.Scale(run="", scaling=self._request(size))))

    def add_work(self, seconds):
        self.backlog += seconds

    def in_slurm(self, *states):
        return [job for job in self.jobs.values() if job.slurm_state in states]

    def calls(self, kind):
        told = [(time, one) for time, one in self.done if isinstance(one, actions.TellSubmitter)]
        return [time for time, one in told if isinstance(one.message, kind)]

    def die(self, silently):
        """Nothing is left to cancel a job."""
        self.ended_at = self.now
        for job in self.in_slurm("RUNNING") if not silently else ():
            job.hear(events.ClusterLost("its head has died"))

    def post(self, event):
        if self.ended_at is None:
            super().post(event)

    def _carry_out(self, action):
        match action:
            case actions.TellJob(run, message):
                self.jobs[run].hear(events.ClusterMessage(message))
            case actions.DropLink(run):
                self.jobs[run].hear(events.ClusterLost("given up"))
            case actions.TellSubmitter(message):
                self.after(self.delay(), lambda: self._ask_slurm(message))
            case actions.Exit():
                self.die(silently=False)
            case _:
                super()._carry_out(action)

    def _ask_slurm(self, message):
        match message:
            case submitter.Submit(number) if refusal := self.refusal(message):
                self.soon(events.SubmitterMessage(submitter.Refused(number, *refusal)))
            case submitter.Submit(number):
                job = self.jobs[str(number + 1)] = Job(self, str(number + 1), message)
                self.after(self.random.uniform(*self.queue_wait), job.start)
                self.soon(events.SubmitterMessage(submitter.Submitted(number, job.id)))
                self.most_queued = max(self.most_queued, len(self.in_slurm("PENDING")))
                self.most_held = max(self.most_held, len(self.in_slurm("PENDING", "RUNNING")))
            case submitter.Cancel(names):
                for name in names:
                    self.jobs[name].end("CANCELLED")
            case submitter.ViewQueue(names):
                jobs = [self.jobs[name] for name in names]
                live = {
                    one.id: SlurmJob(one.id, one.slurm_state, one.reason, partition=self.partition)
                    for one in jobs
                    if not one.ended_at
                }
                gone = {one.id: "it left the queue" for one in jobs if one.ended_at}
                self.soon(events.SubmitterMessage(submitter.QueueViewed(live, gone)))

    def _tick(self):
        if self.ended_at is None and self.state.stage is not Stage.DONE:
            self.post(events.Tick())
            self.after(step.next_tick(self.state), self._tick)

    def run(self):
        """Until the head has ended, and Slurm has no job left. Returns the outcome, if the head gave one."""
        self.begin()
        while self.ended_at is None or self.in_slurm("PENDING", "RUNNING"):
            self.now, _, call = heapq.heappop(self._queue)
            assert self.now < 5000, f"it hangs at {self.state.stage}"
            call()
        return next((finish.outcome for finish in self.actions(actions.Finish)), None)
