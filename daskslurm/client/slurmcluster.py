"""dask-jobqueue's `SLURMCluster`, as a translation onto `Cluster(scheduler="here")`."""

import math
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn
from urllib.parse import urlsplit

import dask
from distributed.core import Status
from distributed.utils import Logs
from tornado.ioloop import IOLoop

from daskslurm.client import jobqueue_arguments, jobqueue_config
from daskslurm.client.acquire import ClusterRequest
from daskslurm.client.cluster import Cluster, running_loop
from daskslurm.client.options import show_keywords
from daskslurm.client.scaling import refuse
from daskslurm.errors import ArgumentError, Mistakes, UsageError
from daskslurm.jobs import control
from daskslurm.protocol.hellos import Answer, ListJobs
from daskslurm.report.progress_line import ProgressLine
from daskslurm.rundir.records import Size
from daskslurm.settings import kinds
from daskslurm.slurm import script

# As in dask-jobqueue, a cluster that nothing refers to runs until it is closed or Python exits.
_open: set["SLURMCluster"] = set()


@dataclass(frozen=True)
class SLURMJob:
    """A job of the cluster that is queued or runs."""

    job_id: str
    status: Status = Status.running


@dataclass(frozen=True)
class SchedulerView:
    """What callers read from `cluster.scheduler`. The scheduler itself is in another process."""

    address: str
    workers: dict[str, Any]
    services: dict[str, Any]  # The dashboard has the `port` of `dashboard_link`.

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the scheduler is in another process, so use client.run_on_scheduler to read its {name}")


class SLURMCluster(Cluster):
    """A replacement for `dask_jobqueue.SLURMCluster`, with its arguments, its config and its methods.

    The scheduler runs on this host, and no job is submitted until you ask for workers.

    Args:
        n_workers: The number of workers to ask for at once.
        asynchronous: Return at once, for use with `await` or `async with`.
        loop: The event loop of an asynchronous cluster.
        **arguments: Those of dask-jobqueue 0.9, such as `cores`, `memory`, `processes`, `queue` and `walltime`. Their
            defaults come from `jobqueue.slurm` in Dask's config, or from the section that `config_name` names.

    Example:
        ```python
        cluster = daskslurm.SLURMCluster(cores=32, memory="120GB", queue="main", walltime="02:00:00")
        cluster.scale(jobs=4)
        client = cluster.get_client()
        ```
    """

    def __init__(
        self, n_workers: int | None = 0, *, asynchronous: bool = False, loop: IOLoop | None = None, **arguments: Any
    ) -> None:
        mistakes = Mistakes()
        with mistakes.gathering():
            self._initial_workers = _number(n_workers or 0, "n_workers")
        self._job = job = jobqueue_arguments.translate(arguments, mistakes)
        self.security, self.job_header, self.job_name = job.security, job.header, job.settings.job_name
        if job.log_directory:  # Slurm fails a job whose log it cannot open, and says nothing.
            os.makedirs(job.log_directory, exist_ok=True)
        request = ClusterRequest({}, job.settings, (), allocation=None, owns=True)
        self._begin(request, request.acquire, "24h", (loop or running_loop()) if asynchronous else None, quiet=True)

    def _connect(self, progress: ProgressLine) -> None:
        super()._connect(progress)
        self.name = self._job.settings.worker_name
        # Even a size of 0 makes the group, so that tasks with no worker get a warning.
        jobs = self._in_jobs(math.ceil, self._initial_workers)[0]
        try:
            self._ask_for(Size(jobs, jobs), None)
        except BaseException:
            self._end_now(self._is_owner)
            raise
        _open.add(self)

    def _end_now(self, stop: Callable[[], bool]) -> None:
        _open.discard(self)
        super()._end_now(stop)

    def _ask_for(self, size: Size, group: str | None, given: Mapping[str, Any] = {}) -> str:
        return super()._ask_for(size, group, {"interface": self._job.worker_interface})

    def _in_jobs(
        self, whole: Callable[[float], int], workers: Any, jobs: Any = None, cores: Any = None, memory: Any = None
    ) -> list[int]:
        """Convert each size that is given to a number of jobs. One that is not 0 needs at least one job."""
        job = self._job
        memory = memory and kinds.parse(kinds.SIZE, memory, "memory")
        sizes = (("workers", workers, job.processes), ("jobs", jobs, 1), ("cores", cores, job.cores))
        shares = [_number(size, name) / each for name, size, each in sizes if size not in (None, math.inf)]
        shares += [] if memory is None else [memory / job.memory]
        return [max(whole(share), share > 0) for share in shares]

    def scale(  # type: ignore[override]
        self, n: int | None = None, jobs: int = 0, memory: str | None = None, cores: int | None = None
    ) -> Any:
        """Ask for enough jobs to have `n` workers, or that many `jobs`, `memory` or `cores`, and return at once."""
        count = max(self._in_jobs(math.ceil, n, jobs if n is None else None, cores, memory), default=0)

        def resize() -> None:
            if self.status is not Status.closed:  # Clean-up code often scales a closed cluster to 0.
                self._ask_for(Size(count, count), None)

        return self._resize(resize)

    scale_up = scale

    def adapt(  # type: ignore[override]
        self,
        *,
        minimum: int | None = 0,
        maximum: float | None = math.inf,
        minimum_jobs: int | None = None,
        maximum_jobs: int | None = None,
        minimum_cores: int | None = None,
        maximum_cores: int | None = None,
        minimum_memory: str | None = None,
        maximum_memory: str | None = None,
        interval: float | str | None = None,
        wait_count: int | None = None,
        target_duration: float | str | None = None,
        worker_key: object = None,
        **others: Any,
    ) -> Any:
        """Submit and release jobs as the work comes and goes. An idle job is kept for `wait_count` intervals.

        `worker_key` has no effect, since jobs always leave whole.
        """
        refuse("adapt", others)
        minimum, maximum = minimum if minimum_jobs is None else None, maximum if maximum_jobs is None else None
        least = max(self._in_jobs(math.ceil, minimum, minimum_jobs, minimum_cores, minimum_memory), default=0)
        most = min(self._in_jobs(math.floor, maximum, maximum_jobs, maximum_cores, maximum_memory), default=None)
        defaults = dask.config.get("distributed.adaptive")
        seconds = kinds.parse(kinds.DURATION, interval or defaults["interval"], "interval")
        idle_after = seconds * _number(defaults["wait-count"] if wait_count is None else wait_count, "wait_count")
        target = kinds.parse(kinds.TIMEOUT, target_duration or defaults["target-duration"], "target_duration")
        # Both limits are rounded to whole jobs, which can take the maximum below an equal minimum.
        adaptive = self._adapt(Size(least, most if most is None else max(least, most), False, idle_after, target), None)
        adaptive.minimum = least * self._job.processes  # Callers show these two as numbers of workers.
        adaptive.maximum *= self._job.processes
        return adaptive

    @property
    def workers(self) -> dict[str, SLURMJob]:
        """The jobs that are queued or run, by id."""
        answer = self._jobs()
        return {row.job: SLURMJob(row.job) for row in (answer.jobs if answer else ()) if row.job}

    def _jobs(self) -> Answer | None:
        return control.ask(self._run, ListJobs) if self._run and self.status is Status.running else None

    @property
    def dashboard_link(self) -> str:
        return super().dashboard_link.replace("//localhost:", "//127.0.0.1:")  # Callers expect an address.

    @property
    def scheduler(self) -> SchedulerView:
        services = {"dashboard": urlsplit(self.dashboard_link)}
        return SchedulerView(self.scheduler_address, self.scheduler_info["workers"], services)

    @property
    def plan(self) -> set[str]:
        """A name for each worker that has been asked for. Only their number has a meaning."""
        answer = self._jobs()
        count = answer.groups[0].wanted_nodes * self._job.processes if answer and answer.groups else 0
        return {f"{self.name}-{index}" for index in range(count)}

    requested = plan

    def _scaling_status(self) -> str:
        """Leave the widget's table of sizes out, since asking the head for it would block the event loop."""
        return ""

    @classmethod
    def from_name(cls, *_: Any, **__: Any) -> NoReturn:
        raise UsageError("the name of a SLURMCluster only names its workers", "use Cluster.from_name with its job_id")

    def job_script(self) -> str:
        """Return the batch script of a job, but for the variable in which it gets its number."""
        settings = replace(self._job.settings, nodes="1")
        return script.write(settings, sys.executable, [f"--join={self.job_id}"], {})

    def _read_logs(self, scheduler: bool, workers: Any) -> Logs:
        head = self._ready and self._ready.head
        logs = super()._read_logs(scheduler, workers)
        return Logs({"Scheduler" if node == head else node: log for node, log in logs.items()})


def _number(value: Any, name: str) -> float:
    if isinstance(value, str) and value.strip().isdecimal():
        return int(value)
    try:
        if 0 <= value < 10**9:
            return float(value)
    except TypeError:
        pass
    raise ArgumentError(f"bad value {value!r} for {name}", "use a number, 0 or more")


show_keywords(SLURMCluster, jobqueue_config.DEFAULTS)
