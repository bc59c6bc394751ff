"""`up` and `doctor` begin here: find out where this process is, and take the matching part."""

import dataclasses
import os
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from daskslurm import codec, text
from daskslurm.auth import key
from daskslurm.errors import DaskSlurmError, Status, UsageError
from daskslurm.jobs import naming, scaling
from daskslurm.jobs.membership import Joining
from daskslurm.launcher import allocation, program
from daskslurm.launcher.launcher import Launcher
from daskslurm.process import uptime
from daskslurm.report import conclusion, dashboard, job_log
from daskslurm.rundir import paths
from daskslurm.rundir.paths import JobDirectory, RunDirectory
from daskslurm.rundir.records import Outcome, Purpose, Request
from daskslurm.settings import groups
from daskslurm.settings.options import Settings
from daskslurm.slurm import clusters, commands, job, nodes, place, step, task
from daskslurm.slurm.place import Place

_OUTSIDE_FIX = (
    "ask Slurm for one (`sbatch sbatch/tcp.sh`, `daskslurm submit`, or `salloc` and then this command), "
    "or pass --local to use this machine alone"
)


# An opener makes the run directory, in the records of that Slurm cluster.
Opener = Callable[[str, Request], RunDirectory]


@dataclass(frozen=True)
class Result:
    status: int = Status.OK
    run: RunDirectory | None = None
    outcome: Outcome | None = None  # if it falls to this process to report it


def start(settings: Settings, argv: Sequence[str], purpose: Purpose = Purpose.UP) -> Result:
    if purpose is not Purpose.UP:  # `doctor` examines this allocation's nodes, as workers.
        workers = settings.workers_per_node or None
        settings = dataclasses.replace(settings, scheduler="job", adapt=(), workers_per_node=workers)
    try:
        return _start(_request(settings, argv, purpose), settings)
    finally:
        job_log.flush()


def join(joining: Joining) -> Result:
    request = _request(joining.settings, (), Purpose.UP, joining.group)
    try:
        return _start(dataclasses.replace(request, joins=joining.membership), joining.settings)
    finally:
        job_log.flush()


def in_background(
    settings: Settings, argv: Sequence[str], notebook_memory: dict[str, int], announce: Callable[[RunDirectory], None]
) -> Result:
    """Start a cluster whose name the caller has claimed. A notebook may be a step of the same job."""

    def open_run(cluster: str, request: Request) -> RunDirectory:
        announce(run := _new_run(cluster, request))
        return run

    request = dataclasses.replace(_request(settings, argv, Purpose.UP), notebook_memory=notebook_memory)
    if settings.outside_slurm:
        return _launch_here(request, settings, open_run)
    commands.require("srun")
    return _launch_step(_in_this_job(request), settings, open_run, overlap=True)


def _request(settings: Settings, argv: Sequence[str], purpose: Purpose, group: str = "") -> Request:
    request = Request("", (), codec.plain(settings), tuple(argv), purpose, time.time(), directory=os.getcwd())
    request = dataclasses.replace(
        request, group=group or groups.of_first_job(settings), scaling=scaling.initial_requests(settings)
    )
    return dataclasses.replace(request, link_template=dashboard.template(settings))


def _in_this_job(request: Request) -> Request:
    return dataclasses.replace(
        request,
        job=task.job_id(),
        restarts=task.restart_count(),
        login=task.submit_host(),
        array_task=task.array_task(),
    )


def _start(request: Request, settings: Settings) -> Result:
    if settings.outside_slurm:
        return _launch_here(request, settings, _new_named_run)
    where = place.locate()
    if where is Place.OUTSIDE:
        fix = f"use `daskslurm submit --join {request.joins.job}`, or `daskslurm scale`" if request.joins else ""
        raise UsageError("this is not a Slurm allocation", fix or _OUTSIDE_FIX)
    if where is Place.OTHER_PTY_TASK:  # The first task, which has the terminal, starts an agent here.
        return Result()
    request = _in_this_job(request)
    alone_without_srun = where is Place.TERMINAL and len(task.step_nodes()) == 1 and not commands.available("srun")
    if where is Place.TASK or alone_without_srun:
        return _run_as_task(request, settings)
    if not commands.available("srun"):
        fix = "start one task per node from outside, as `srun daskslurm up`, without --pty"
        raise UsageError("srun is not on PATH, so the other nodes cannot be started from here", fix)
    return _launch_step(request, settings, _new_named_run, overlap=where is Place.TERMINAL)


def _check(request: Request, settings: Settings) -> None:
    if (settings.min_nodes or 0) > len(request.nodes):
        cause = f"min-nodes is {settings.min_nodes}, but the job has {text.count(len(request.nodes), 'node')}"
        raise UsageError(cause, "lower --min-nodes")
    if not settings.has_workers and len(request.nodes) > 1:
        cause = f"workers-per-node is 0, so all but one of the job's {len(request.nodes)} nodes would be idle"
        raise UsageError(cause, "ask Slurm for one node")


def _new_run(cluster: str, request: Request) -> RunDirectory:
    run = JobDirectory.of(cluster, request.job).new_run()
    run.write(request)
    return run


def _name(request: Request) -> str | None:
    starts_a_cluster = request.purpose is Purpose.UP and not request.settings["dry_run"]
    return request.settings["name"] if starts_a_cluster else None


def _new_named_run(cluster: str, request: Request) -> RunDirectory:
    runs: list[RunDirectory] = []

    def open_run() -> JobDirectory:
        runs.append(_new_run(cluster, request))
        return runs[0].job

    naming.claim(_name(request), open_run, own=JobDirectory.of(cluster, request.job))
    return runs[0]


def _launch(
    run: RunDirectory, request: Request, settings: Settings, argv: list[str], environ: dict[str, str]
) -> Result:
    secret = key.ensure_key(paths.home())

    async def launch() -> Outcome:
        launcher = Launcher(run, request, settings, secret)
        return await launcher.launch(argv, environ | {paths.HOME_VARIABLE: str(paths.home())})

    outcome = uptime.run(launch())
    return Result(outcome.status, run, outcome)


def _launch_here(request: Request, settings: Settings, open_run: Opener) -> Result:
    if request.scaling:
        commands.require("sbatch")
    name = task.local_task().node
    request = dataclasses.replace(
        request, job=f"local-{socket.gethostname()}-{os.getpid()}", nodes=(name,), launcher=True
    )
    _check(request, settings)
    run = open_run(paths.LOCAL, request)
    run.job.mark_end(False)
    result = _launch(run, request, settings, program.agent(run, settings), dict(os.environ))
    run.job.mark_end(True)
    return result


def _launch_step(request: Request, settings: Settings, open_run: Opener, overlap: bool) -> Result:
    held = job.running(request.job, commands.CONTROLLER_TIMEOUT, lambda: job_log.say("waiting for Slurm's controller"))
    if not held.shares:
        fix = "start one task per node yourself, as `srun daskslurm up`"
        raise DaskSlurmError(f"scontrol does not list the nodes of job {held.id}", fix)
    request = allocation.described(request, held, nodes.describe(held.shares, held.cluster), os.environ)
    _check(request, settings)
    run = open_run(clusters.current(), request)
    options = ["--job-name=daskslurm", "--input=0", step.UNBOUND]
    if settings.min_nodes:
        options.append("--no-kill")
    options += settings.srun_arg
    argv = step.on_every_node(held, program.agent(run, settings), options, overlap)
    return _launch(run, request, settings, argv, step.variables(held))


def _unused_nodes(used: Sequence[str]) -> tuple[str, ...]:
    if not (unused := set(task.job_nodes()) - set(used)):
        return ()
    fix = 'for all, run `daskslurm up` without srun or in a terminal, or Cluster(allocation="current") in Python'
    return (f"this step has {len(used)} of the job's nodes, and leaves {text.hosts(unused)} unused; {fix}",)


def _run_as_task(request: Request, settings: Settings) -> Result:
    if settings.caches_imports:
        from daskslurm.imports import hook

        hook.begin(str(paths.import_cache()))
    from daskslurm.agent.task import run_agent, run_head_and_agent

    if settings.python:
        fix = f"leave srun out, or run `srun {settings.python} -m daskslurm up` without --python"
        raise UsageError("--python cannot be used in a task of srun", fix)
    own = task.read_task()
    if own.local_id:  # The node's first task takes all of it, and warns if it cannot.
        return Result()
    cluster = task.cluster_name() or "slurm"
    directory = JobDirectory.of(cluster, request.job)
    directory.create()  # If that fails, it does so on all nodes at once, and none waits for a head.
    if own.node_id:
        result = uptime.run(run_agent(lambda: directory.run_of_step(task.step_name()), own, settings.start_timeout))
        return Result(result.status, directory.run_of_step(task.step_name()), result.outcome)
    names = tuple(task.step_nodes())
    request = dataclasses.replace(request, nodes=names, job_end=task.end_time(), job_cpus=task.job_cpus())
    request = dataclasses.replace(request, warnings=_unused_nodes(names))
    run = _new_run(cluster, request)
    directory.set_run_of_step(task.step_name(), run)
    try:
        _check(request, settings)
        naming.claim(_name(request), lambda: directory, own=directory)
        result = uptime.run(run_head_and_agent(run, request, own))
    except DaskSlurmError as error:
        return Result(error.status, run, conclusion.in_place_of_head(run, own.node, error))
    return Result(result.status, run, result.outcome)
