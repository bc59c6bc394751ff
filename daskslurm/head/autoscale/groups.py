"""Each group's target size, and what its next job is likely to bring."""

import math
from dataclasses import replace

from daskslurm import codec
from daskslurm.errors import DaskSlurmError
from daskslurm.head.actions import ClusterStep
from daskslurm.head.autoscale.state import Capacity, Group
from daskslurm.head.state import ClusterState
from daskslurm.plan import sizing
from daskslurm.protocol import roles
from daskslurm.rundir.records import JobState, ScaleRequest
from daskslurm.settings import groups
from daskslurm.settings.options import Settings

_MOST_WARNINGS = 50
_UNKNOWN = 10**9  # A job of unknown size counts as large enough, so that only one is submitted at first.


def enable_scaling(step: ClusterStep) -> None:
    """Make the first job's group, and have the scheduler report its demand for workers from now on."""
    state = step.state
    if state.autoscale.groups:
        return
    name = state.request.group
    state.autoscale.groups[name] = Group(name, groups.resources(name, state.settings))
    step.tell_scheduler(roles.EnableScaling(name, _head_has_gpu(state)))


def _head_has_gpu(state: ClusterState) -> bool:
    return bool(state.facts()[0].gpus)


def set_target(step: ClusterStep, request: ScaleRequest) -> None:
    """Give a group its new target size. That also ends a pause, since the user may have mended its cause."""
    state, settings = step.state, codec.load(Settings, request.settings)
    enable_scaling(step)
    name = request.group or state.request.group
    group = state.autoscale.groups.setdefault(name, Group(name, ()))
    if not group.request or request != replace(group.request, size=request.size):
        gpu_options = (settings.gpus, settings.gpus_per_node, settings.gpus_per_task, "gpu" in (settings.gres or ""))
        group.has_gpus = any(gpu_options) or settings.device in ("gpu", "gpu-plain")
        group.resources = groups.resources(name, settings)
        set_demand(state, state.autoscale.demand)
        group.new_job = _guess_capacity(state, settings, like_first=request.group is None)
    if group.has_gpus and request.size.minimum and not _head_has_gpu(state):
        # A group with no minimum gets a job only for a graph that the scheduler has read.
        warn(step, f"group {name} has GPUs, but the scheduler's host has none, so {roles.GPU_GRAPH_ADVICE}")
    if request.size.target_duration:
        step.tell_scheduler(roles.SetTargetDuration(request.size.target_duration))
    group.request, group.requested_at, group.pause, group.lapsed = request, step.now, None, False
    group.failed_joins = group.early_deaths = 0
    if not group.refusals:
        group.submit_at = 0
    for job in state.autoscale.jobs_of(group):
        job.counted, job.stays_until = True, 0
        if job.state is JobState.RUNNING:
            job.reason = ""


def set_demand(state: ClusterState, demand: roles.Demand) -> None:
    """Keep the scheduler's report, and learn the resources that workers really have, however they got them."""
    autoscale = state.autoscale
    autoscale.demand = demand
    names = {"": state.request.group} | {job.id: job.group for job in autoscale.by_id.values() if job.number}
    for job_id, load in demand.jobs.items():
        if group := autoscale.groups.get(names.get(job_id, "")):
            group.resources = tuple(dict.fromkeys([*group.resources, *load.resources]))


def _guess_capacity(state: ClusterState, settings: Settings, like_first: bool) -> Capacity:
    nodes = groups.nodes_in_a_job(settings)
    likely = sizing.likely_workers(settings, state.facts()[0].versions)
    if like_first and not state.settings.outside_slurm:
        facts = state.facts()[0]
        try:
            alone = replace(facts, grant=replace(facts.grant, notebook_memory=0))
            workers = sizing.shape_workers(alone, settings, is_head=False, ucx=False)
            likely = len(workers), sum(worker.threads for worker in workers)
        except DaskSlurmError:  # The job itself will report this.
            likely = None
    workers_each, threads_each = likely or (_UNKNOWN, _UNKNOWN)
    return Capacity(nodes, nodes * workers_each, nodes * threads_each, math.inf)


def first_job(state: ClusterState) -> Capacity:
    nodes = state.open_workers()
    if not (workers := [worker for node in nodes for worker in node]):
        return Capacity()
    memory = sum(sizing.room_for_results(worker.memory) for worker in workers)
    return Capacity(len(nodes), len(workers), sum(worker.threads for worker in workers), memory)


def first_jobs_share(state: ClusterState, group: Group) -> Capacity:
    return first_job(state) if group.name == state.request.group else Capacity()


def running(state: ClusterState, group: Group) -> Capacity:
    first, jobs = first_jobs_share(state, group), state.autoscale.jobs_of(group)
    return sum((job.capacity for job in jobs if job.capacity and job.state is JobState.RUNNING), first)


def warn(step: ClusterStep, line: str, again: bool = False) -> None:
    """Warn once, in the job log and to clients, since a notebook's user may never see the log."""
    warnings = step.state.autoscale.warnings
    if line in warnings and not again:
        return
    warnings[line] = None
    if len(warnings) > _MOST_WARNINGS:
        del warnings[next(iter(warnings))]
    step.say(f"warning: {line}")
    step.tell_scheduler(roles.WarnClients(line))
