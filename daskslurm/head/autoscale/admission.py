"""Admitting a job that joins, and handling its messages until its link ends."""

import math
from dataclasses import replace

from daskslurm import text
from daskslurm.head import restarts
from daskslurm.head.actions import ClusterStep, DropLink, TellJob, TellSubmitter
from daskslurm.head.autoscale import groups, leaving, suspension
from daskslurm.head.autoscale.state import Capacity, Group, Job
from daskslurm.head.state import ClusterState
from daskslurm.plan import build, network, sizing
from daskslurm.plan.model import ClusterInfo
from daskslurm.protocol import member, roles
from daskslurm.protocol.hellos import ExpectJob, JobHello
from daskslurm.protocol.message import VERSION, Message
from daskslurm.protocol.session import longest_silence
from daskslurm.protocol.submitter import Adopt, Forget
from daskslurm.report import deaths
from daskslurm.rundir.records import JobState

_DOWN_TIMEOUT = 45.0  # `daskslurm down` waits for a minute.


def _refusal(state: ClusterState, hello: JobHello) -> member.Dismiss | None:
    submitted = state.autoscale.by_number.get(hello.order)
    if state.shutdown.decided or state.autoscale.closed:
        return member.Dismiss(f"the cluster of job {state.request.job} is stopping")
    if hello.order and not (submitted and submitted.is_queued):
        return member.Dismiss("it is no longer needed")
    if not state.ready:
        return member.Dismiss("the cluster is not ready", "join it once it is")
    if hello.protocol != VERSION:
        return member.Dismiss("the cluster runs another release of daskslurm", "use its Python environment")
    if hello.job in state.autoscale.by_id or hello.job == state.request.job:
        return member.Dismiss(f"a job {hello.job} is already part of the cluster", "join from another allocation")
    return None


def expect(step: ClusterStep, hello: ExpectJob) -> None:
    """Follow a job that the user has submitted to join, so that it is shown and ends with the cluster."""
    autoscale = step.state.autoscale
    if any(job.id == hello.job for job in (*autoscale.history, *autoscale.live)):
        return
    groups.enable_scaling(step)
    autoscale.groups.setdefault(hello.group, Group(hello.group, hello.resources))
    job = Job(hello.group, JobState.QUEUED, hello.nodes, step.now, id=hello.job, cluster=hello.cluster, counted=False)
    autoscale.live[job] = None
    step.do(TellSubmitter(Adopt(job.full_id)))


def linked(step: ClusterStep, hello: JobHello) -> None:
    state, autoscale = step.state, step.state.autoscale
    if refusal := _refusal(state, hello):
        step.do(TellJob(hello.directory, refusal))
        return
    groups.enable_scaling(step)
    group = autoscale.groups.setdefault(hello.group, Group(hello.group, hello.resources))
    expected = next((one for one in autoscale.live if (one.id, one.cluster) == (hello.job, hello.cluster)), None)
    job = (
        autoscale.by_number.get(hello.order)
        or expected
        or Job(group.name, JobState.JOINING, 0, step.now, counted=False)
    )
    job.group = group.name
    if job.id:
        step.do(TellSubmitter(Forget(job.full_id)))
    job.state, job.reason = JobState.JOINING, ""
    job.id, job.cluster, job.run = hello.job, hello.cluster, hello.directory
    job.hosts, job.nodes = hello.hosts, len(hello.hosts)
    job.heard_at = job.started_at = step.now
    autoscale.live[job] = None
    autoscale.by_id[job.id] = autoscale.links[job.run] = job
    autoscale.history.append(job)
    autoscale.unstored = True
    step.do(TellJob(job.run, _welcome(state, job)))
    if state.ending_notice:
        step.do(TellJob(job.run, member.ClusterEnding(True)))


def _welcome(state: ClusterState, job: Job) -> member.Welcome:
    facts = state.nodes[state.head].facts
    assert state.plan and state.listening and facts
    shared = replace(state.plan.shared, job=job.id, group=job.group)
    # Workers must reach each other, so the first of them settle the network.
    ends = [one.head for one in state.networks if one.head.address in state.listening.addresses]
    if state.settings.has_workers or state.autoscale.network:
        ends = [state.autoscale.network or ends[0]]
    return member.Welcome(
        host=ClusterInfo(state.head, facts.versions, build.hash_seed(facts), shared),
        networks=tuple(ends),
        schedulers=state.listening.addresses,
        import_paths=state.startup.script.import_paths,
        token=state.token,
        by_auto=state.settings.mode == "auto",
    )


def on_message(step: ClusterStep, job: Job, message: Message) -> None:
    job.heard_at = step.now
    if job.suspended_since is not None:
        suspension.resumed(step, job)
    match message:
        case member.JobUsage(usage):
            job.usage = usage
        case member.JobStopped():
            job.left = message
            unlink(step, job, message.outcome.reason)
        case _ if not job.is_live:
            pass
        case roles.Verify():
            step.tell_scheduler(replace(message, job=job.id))
        case roles.DropWorkers():
            step.tell_scheduler(message)
        case roles.WorkerRestarted():
            restarts.worker_restarted(step, "", message)
        case roles.Warn(line):
            groups.warn(step, line)
        case member.JobVerified():
            _admit(step, job, message)
        case member.Shrunk(nodes, workers, threads, memory):
            job.capacity = Capacity(nodes, workers, threads, sizing.room_for_results(memory) if workers else 0)
            if not workers and job.state is JobState.RUNNING:
                leaving.dismiss(step, job, "its workers were retired")
                step.say(f"job {job.id} has left: {job.reason}")
                leaving.count_failure(step, job, job.reason, f"see `daskslurm logs {job.id}`")
        case member.TimeLeft(length, seconds_left, must_leave):
            earlier = job.limit.ends_at
            job.limit.update(length, seconds_left, step.now)
            job.must_leave = job.must_leave or must_leave
            leaving.check_time_left(step, job, changed=not math.isclose(earlier, job.limit.ends_at, abs_tol=2))
        case member.RequestDrain():
            job.must_leave = "it was stopped by `daskslurm down`"
            job.leave_by = min(job.leave_by, step.now + _DOWN_TIMEOUT)
            leaving.check_time_left(step, job, changed=True)
        case member.JobStopping(cause, fix, preempted):
            leaving.fail(step, job, cause, fix, counts=not preempted)


def _admit(step: ClusterStep, job: Job, proven: member.JobVerified) -> None:
    autoscale, group = step.state.autoscale, step.state.autoscale.groups[job.group]
    if autoscale.network not in (None, proven.network):
        cause = f"it is on {proven.network.subnet}, and the cluster's workers are not"
        step.do(TellJob(job.run, member.Dismiss(cause, network.COMMON_NETWORK)))
        leaving.fail(step, job, cause, network.COMMON_NETWORK)
        return
    autoscale.network, autoscale.unstored = proven.network, True
    job.state, job.admitted_at = JobState.RUNNING, step.now
    job.capacity = Capacity(job.nodes, proven.workers, proven.threads, sizing.room_for_results(proven.memory))
    job.admitted_threads, job.cores, job.gpus = proven.threads, proven.cores, proven.gpus
    if job.number:
        group.queue_wait = step.now - job.submitted_at
        group.failed_joins = 0
        if job.nodes == group.new_job.nodes:
            group.new_job = job.capacity
    else:
        job.needed_at = step.now
    step.tell_scheduler(roles.Admit(job.id))
    size = f"{text.count(proven.workers, 'worker')} on {text.hosts(job.hosts)}"
    step.say(f"job {job.id} has joined group {job.group}: {size}, {proven.transport}")
    for line in proven.warnings:
        groups.warn(step, line)


def verified(step: ClusterStep, message: roles.Verified) -> None:
    if job := step.state.autoscale.by_id.get(message.job):
        step.do(TellJob(job.run, message))


def unlink(step: ClusterStep, job: Job, cause: str, fix: str = "") -> None:
    if job.is_live:
        leaving.fail(step, job, cause, fix or f"see `daskslurm logs {job.id}`")
    del step.state.autoscale.links[job.run]
    step.do(DropLink(job.run))


def check_silences(step: ClusterStep) -> None:
    timeout = step.state.settings.node_timeout
    for job in list(step.state.autoscale.links.values()):
        if step.now > job.heard_at + longest_silence(timeout):
            cause = f"its first node died or is cut off: silent for {text.duration(timeout)}"
            unlink(step, job, cause, deaths.ASK_ADMINISTRATORS)
