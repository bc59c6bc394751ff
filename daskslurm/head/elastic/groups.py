"""Groups: the size that each is asked to have, and what its next job is likely to bring."""

import math
from dataclasses import replace

from daskslurm import codec
from daskslurm.errors import DaskSlurmError
from daskslurm.head.actions import Step
from daskslurm.head.elastic.state import Group
from daskslurm.head.state import ClusterState
from daskslurm.plan import scaling, sizing
from daskslurm.plan.scaling import Capacity
from daskslurm.protocol import roles
from daskslurm.rundir.records import JobState, Scaling
from daskslurm.settings import groups
from daskslurm.settings.options import Settings

_MOST_WARNINGS = 50
_PLENTY = 10**9  # so that one job is asked for, until it has shown its size


def open_up(step: Step) -> None:
    """Until this, the cluster is as one that will never have a second job."""
    state = step.state
    if state.elastic.groups:
        return
    name = state.request.group
    state.elastic.groups[name] = Group(name, groups.resources(name, state.settings))
    cuda = any(worker.is_cuda for node in state.planned() for worker in node.workers)
    step.tell_scheduler(roles.Elastic(name, cuda))


def ask_for(step: Step, wish: Scaling) -> None:
    """A new wish also ends a pause, since the user may have mended its cause."""
    state, settings = step.state, codec.load(Settings, wish.settings)
    open_up(step)
    name = wish.group or state.request.group
    group = state.elastic.groups.setdefault(name, Group(name, ()))
    if wish.settings != group.settings:
        group.settings, group.like_first = wish.settings, wish.group is None
        group.resources = groups.resources(name, settings)
        group.has_gpus = any(
            [settings.gpus, settings.gpus_per_node, settings.gpus_per_task, "gpu" in (settings.gres or "")]
        )
        group.has_gpus |= settings.device in ("gpu", "gpu-plain")
        group.new_job = _guess(state, group, settings)
    group.size, group.pause, group.failed_joins, group.early_deaths = wish.size, None, 0, 0
    if not group.refusals:
        group.submit_at = 0
    for job in state.elastic.jobs_of(group):
        job.counted, job.stays_until = True, 0
        job.reason = "" if job.state is JobState.RUNNING else job.reason


def _guess(state: ClusterState, group: Group, settings: Settings) -> Capacity:
    nodes, likely = groups.nodes_in_a_job(settings), sizing.likely_workers(settings)
    if group.like_first and not state.settings.outside_slurm:
        facts = state.facts()[0]
        try:
            alone = replace(facts, grant=replace(facts.grant, notebook_memory=0))
            workers = sizing.shape_workers(alone, settings, is_head=False, ucx=False)
            likely = len(workers), sum(worker.threads for worker in workers)
        except DaskSlurmError:  # the job will say so
            likely = None
    workers_each, threads_each = likely or (_PLENTY, _PLENTY)
    return Capacity(nodes, nodes * workers_each, nodes * threads_each, math.inf)


def first_job(state: ClusterState) -> Capacity:
    nodes = [node for node in state.planned() if state.nodes[node.name].has_nannies]
    if not (workers := [worker for node in nodes for worker in node.workers]):
        return Capacity()
    memory = sum(scaling.room(worker.memory) for worker in workers)
    return Capacity(len(nodes), len(workers), sum(worker.threads for worker in workers), memory)


def first_jobs_share(state: ClusterState, group: Group) -> Capacity:
    return first_job(state) if group.name == state.request.group else Capacity()


def running(state: ClusterState, group: Group) -> Capacity:
    first, jobs = first_jobs_share(state, group), state.elastic.jobs_of(group)
    return sum((job.capacity for job in jobs if job.capacity and job.state is JobState.RUNNING), first)


def warn(step: Step, line: str) -> None:
    """Once, in the job log and to clients: a notebook's user may never see the log."""
    warnings = step.state.elastic.warnings
    if line in warnings:
        return
    warnings[line] = None
    if len(warnings) > _MOST_WARNINGS:
        del warnings[next(iter(warnings))]
    step.say(f"warning: {line}")
    step.tell_scheduler(roles.WarnClients(line))
