"""What the head of a joining job says, from its hello to its last words."""

from collections.abc import Callable
from dataclasses import replace

from daskslurm import text
from daskslurm.head.actions import DropLink, Step, TellJob, TellSubmitter
from daskslurm.head.elastic import groups, leaving
from daskslurm.head.elastic.state import Group, Job
from daskslurm.head.state import ClusterState
from daskslurm.plan import build, network, scaling
from daskslurm.plan.model import Host
from daskslurm.plan.scaling import Capacity
from daskslurm.protocol import member, roles
from daskslurm.protocol.hellos import JobHello
from daskslurm.protocol.message import VERSION, Message
from daskslurm.protocol.session import longest_silence
from daskslurm.protocol.submitter import Forget
from daskslurm.report import deaths
from daskslurm.rundir.records import JobState

_DOWN_DEADLINE = 45.0  # `daskslurm down` waits for a minute


def _refusal(state: ClusterState, hello: JobHello) -> member.Dismiss | None:
    order = state.elastic.orders.get(hello.order)
    if state.verdict.reached or state.elastic.closed:
        return member.Dismiss(f"the cluster of job {state.request.job} is stopping")
    if hello.order and not (order and order.is_unlinked):
        return member.Dismiss("it is no longer needed")
    if not state.ready:
        return member.Dismiss("the cluster is not ready", "join it once it is")
    if hello.protocol != VERSION:
        return member.Dismiss("the cluster runs another release of daskslurm", "use its Python environment")
    if hello.job in state.elastic.by_id or hello.job == state.request.job:
        return member.Dismiss(f"a job {hello.job} is already part of the cluster", "join from another allocation")
    return None


def linked(step: Step, hello: JobHello) -> None:
    state, elastic = step.state, step.state.elastic
    if refusal := _refusal(state, hello):
        step.do(TellJob(hello.directory, refusal))
        return
    groups.open_up(step)
    group = elastic.groups.setdefault(hello.group, Group(hello.group, hello.resources))
    job = elastic.orders.get(hello.order) or Job(group.name, JobState.JOINING, 0, step.now, counted=False)
    if job.name:
        step.do(TellSubmitter(Forget(job.name)))
    job.state, job.reason, job.id, job.cluster, job.run = (
        JobState.JOINING,
        "",
        hello.job,
        hello.cluster,
        hello.directory,
    )
    job.hosts, job.nodes, job.heard_at, job.started_at = hello.hosts, len(hello.hosts), step.now, step.now
    elastic.live[job] = None
    elastic.by_id[job.id] = elastic.links[job.run] = job
    elastic.history.append(job)
    elastic.unstored = True
    step.do(TellJob(job.run, _welcome(state, job)))
    if state.allocations[state.request.job].warned:
        step.do(TellJob(job.run, member.ClusterEnding(True)))


def _welcome(state: ClusterState, job: Job) -> member.Welcome:
    facts = state.nodes[state.head].facts
    assert state.plan and state.listening and facts
    shared = replace(state.plan.shared, job=job.id, group=job.group)
    # Workers must reach each other, so the first of them settle the network.
    ends = [one.head for one in state.networks if one.head.address in state.listening.addresses]
    if state.settings.has_workers or state.elastic.network:
        ends = [state.elastic.network or ends[0]]
    return member.Welcome(
        host=Host(state.head, facts.versions, build.hash_seed(facts), shared),
        networks=tuple(ends),
        schedulers=state.listening.addresses,
        import_paths=state.script.import_paths,
        token=state.token,
        by_auto=state.settings.mode == "auto",
    )


def hear(step: Step, job: Job, message: Message, restarted: Callable[[roles.WorkerRestarted], None]) -> None:
    job.heard_at = step.now
    match message:
        case member.JobUsage(usage):
            job.usage = usage
        case member.Left():
            job.left = message
            unlink(step, job, message.outcome.reason)
        case _ if not job.is_live:
            pass
        case roles.Verify():
            step.tell_scheduler(replace(message, job=job.id))
        case roles.DropWorkers():
            step.tell_scheduler(message)
        case roles.WorkerRestarted():
            restarted(message)
        case roles.Warn(line):
            groups.warn(step, line)
        case member.Proven():
            _admit(step, job, message)
        case member.Clock(length, seconds_left, must_leave):
            earlier, job.ends_at = job.ends_at, None if seconds_left is None else step.now + seconds_left
            job.length, job.must_leave = length, job.must_leave or must_leave
            leaving.check_clock(step, job, changed=abs((earlier or 0) - (job.ends_at or 0)) > 2)
        case member.Leave():
            job.must_leave, job.leave_by = (
                "it was stopped by `daskslurm down`",
                job.leave_by or step.now + _DOWN_DEADLINE,
            )
            leaving.check_clock(step, job, changed=True)
        case member.Quitting(cause, fix, preempted):
            leaving.fail(step, job, cause, fix, counts=not preempted)


def _admit(step: Step, job: Job, proven: member.Proven) -> None:
    elastic, group = step.state.elastic, step.state.elastic.groups[job.group]
    if elastic.network not in (None, proven.network):
        cause = f"it is on {proven.network.subnet}, and the cluster's workers are not"
        step.do(TellJob(job.run, member.Dismiss(cause, network.COMMON_NETWORK)))
        leaving.fail(step, job, cause, network.COMMON_NETWORK)
        return
    elastic.network, elastic.unstored = proven.network, True
    job.state, job.admitted_at = JobState.RUNNING, step.now
    job.capacity = Capacity(job.nodes, proven.workers, proven.threads, scaling.room(proven.memory))
    if job.order:
        group.wait, group.failed_joins = step.now - job.submitted_at, 0
        if job.nodes == group.new_job.nodes:
            group.new_job = job.capacity
    else:
        job.needed_at = step.now
    step.tell_scheduler(roles.Admit(job.id))
    size = f"{text.count(proven.workers, 'worker')} on {text.hosts(job.hosts)}"
    step.say(f"job {job.id} has joined group {job.group}: {size}, {proven.transport}")
    for line in proven.warnings:
        groups.warn(step, line)


def verified(step: Step, message: roles.Verified) -> None:
    if job := step.state.elastic.by_id.get(message.job):
        step.do(TellJob(job.run, message))


def unlink(step: Step, job: Job, cause: str, fix: str = "") -> None:
    if job.is_live:
        leaving.fail(step, job, cause, fix or f"see `daskslurm logs {job.id}`")
    del step.state.elastic.links[job.run]
    step.do(DropLink(job.run))


def check_silences(step: Step) -> None:
    timeout = step.state.settings.node_timeout
    for job in list(step.state.elastic.links.values()):
        if step.now > job.heard_at + longest_silence(timeout):
            cause = f"its first node died or is cut off: silent for {text.duration(timeout)}"
            unlink(step, job, cause, deaths.ASK_ADMINISTRATORS)
