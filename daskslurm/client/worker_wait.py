"""Wait until a cluster has a number of workers, or until it is clear that they will not come."""

import threading
import time
import warnings

from distributed import exceptions
from distributed.core import Status
from distributed.deploy.cluster import Cluster

from daskslurm.client.worker_list import WorkerList
from daskslurm.errors import DaskSlurmError, UsageError
from daskslurm.jobs import control, lookup, scaling, waiting
from daskslurm.protocol.hellos import ListJobs
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import Progress

_ASK_HEAD_EVERY = 2.0


def warn_if_no_room(run: RunDirectory, wanted: int) -> None:
    """Warn if the first job is too small for that many workers, and no further jobs have been asked for."""
    planned = (run.read(Progress) or Progress("")).expected_workers
    if wanted > planned and not ((answer := control.ask(run, ListJobs)) and answer.groups):
        cause = f"waiting for {wanted} workers, but job {run.job.id} has room for {planned}"
        warnings.warn(f"{cause}; unless you start others yourself, none will come", stacklevel=4)


def until_running(
    cluster: Cluster, run: RunDirectory, workers: WorkerList, wanted: int, timeout: float, cancelled: threading.Event
) -> None:
    """Return once `wanted` workers run, or once `cancelled` is set. Raise if time runs out or they cannot come."""
    began = time.monotonic()
    ask_at = began + _ASK_HEAD_EVERY
    while cluster.status is Status.running:
        running = sum(one["status"] == "running" for one in cluster.scheduler_info["workers"].values())
        if running >= wanted and workers.asked_at > began:
            return
        if workers.lacks_certificate and workers.asked_at > began:
            fix = "name it in your Dask config, or first make a Client(cluster, security=...)"
            raise UsageError("the cluster uses TLS, and this process has no certificate", fix)
        if time.monotonic() > began + timeout:
            if running >= wanted:
                return
            raise _too_few_workers(running, wanted, timeout)
        if time.monotonic() > ask_at and running < wanted:
            if answer := control.ask(run, ListJobs):
                scaling.raise_if_paused(answer)
            ask_at = time.monotonic() + _ASK_HEAD_EVERY
        workers.refresh_soon()
        if cancelled.wait(0.1):
            return
    current = lookup.find(run.job.full_id)
    raise DaskSlurmError("the cluster is closed", "make a new one") if current.live else waiting.why_gone(current)


def _too_few_workers(running: int, wanted: int, timeout: float) -> TimeoutError:
    if hasattr(exceptions, "WorkerStartTimeoutError"):  # Older Dasks raise a plain TimeoutError.
        return exceptions.WorkerStartTimeoutError(running, wanted, timeout)
    return TimeoutError(f"Only {running}/{wanted} workers arrived after {timeout}")
